"""What happens to a request that DynamoDB does not decide in time."""
