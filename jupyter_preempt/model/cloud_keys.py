"""The environment variables that hold a user's own keys for a cloud."""

# A kernel may have set them only so that we can reach a bucket or rent a machine.
CLOUD_KEYS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_CONNECTION_STRING",
    "RUNPOD_API_KEY",
    "SKYPILOT_SERVICE_ACCOUNT_TOKEN",
)
