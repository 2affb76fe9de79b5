import pytest

import jupyter_preempt as preempt
from jupyter_preempt.model.cloud_keys import cloud_keys_among
from jupyter_preempt.store.jobs import Store


@pytest.mark.confined
def test_a_key_that_the_notebook_has_set_goes_to_a_pod_only_if_it_is_named(cloud, new_kernel):
    cloud.sold_out = True
    kernel = new_kernel()
    kernel.run("import os\nos.environ['AWS_SECRET_ACCESS_KEY'] = 'the-users-own-key-1234567890'")
    kernel.run("os.environ.update(dict(LAMBDA_API_KEY='secret_of_another_cloud_123'))")
    assert "Not sent to a rented machine" in kernel.submit("x = 1", "--name without").text
    kernel.submit("x = 1", "--name with --secret AWS_SECRET_ACCESS_KEY")
    secrets = {job.name: list(Store().private(job.id).secrets) for job in preempt.jobs()}
    assert secrets == {"without": [], "with": ["AWS_SECRET_ACCESS_KEY"]}


def test_each_clouds_keys_are_known_and_a_models_key_or_a_setting_is_not():
    keys = """AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_BEARER_TOKEN_BEDROCK
    AZURE_CLIENT_SECRET AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_CONNECTION_STRING VAST_API_KEY
    AZURE_STORAGE_SAS_TOKEN CLOUDSDK_AUTH_ACCESS_TOKEN DIGITALOCEAN_ACCESS_TOKEN NEBIUS_IAM_TOKEN
    RUNPOD_API_KEY SKYPILOT_SERVICE_ACCOUNT_TOKEN"""
    others = "HF_TOKEN AZURE_OPENAI_API_KEY AWS_REGION AWS_WEB_IDENTITY_TOKEN_FILE LAMBDA_L2"
    assert cloud_keys_among(f"{keys} {others}".split()) == set(keys.split())
