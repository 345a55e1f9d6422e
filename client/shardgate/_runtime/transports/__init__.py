"""The ways to DynamoDB: direct, or through the AWS SDK. Importing these imports botocore."""
