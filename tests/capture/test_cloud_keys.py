import pytest

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store


@pytest.mark.confined
def test_a_key_that_the_notebook_has_set_goes_to_a_pod_only_if_it_is_named(cloud, new_kernel):
    cloud.sold_out = True
    kernel = new_kernel()
    kernel.run("import os\nos.environ['AWS_SECRET_ACCESS_KEY'] = 'the-users-own-key-1234567890'")
    assert "Not sent to a rented machine" in kernel.submit("x = 1", "--name without").text
    kernel.submit("x = 1", "--name with --secret AWS_SECRET_ACCESS_KEY")
    secrets = {job.name: list(Store().private(job.id).secrets) for job in preempt.jobs()}
    assert secrets == {"without": [], "with": ["AWS_SECRET_ACCESS_KEY"]}
