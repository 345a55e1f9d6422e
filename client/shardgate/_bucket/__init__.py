"""One bucket: what is known of it, and its debits and refunds."""
