"""The real SkyPilot, with moto in the place of AWS. moto keeps EC2's records and boots nothing."""

import json
import socket
import subprocess
from pathlib import Path

import botocore.session
import yaml
from rigs import parts
from rigs.ports import free_port
from rigs.skypilot import SkyPilot
from rigs.waiting import until

_REGION = "us-east-1"
_MACHINES = f"""\
InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Arch,Price,SpotPrice,Region,AvailabilityZone
m6i.large,,,2.0,8.0,,x86_64,0.1,0.04,{_REGION},use1-az6
"""
_IMAGES = """\
Tag,Region,OS,OSVersion,ImageId,CreationDate
skypilot:custom-cpu-ubuntu-ray256,{region},ubuntu,22.04,{image},20260101
"""


class SkyPilotOnAws(SkyPilot):
    cloud = "AWS"

    def _start_cloud(self, stack):
        port = free_port()
        self._endpoint = f"http://127.0.0.1:{port}"
        command = [parts.tool("moto_server"), "--host", "127.0.0.1", "--port", str(port)]
        with open(self.root / "moto.log", "w") as log:
            moto = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(moto.kill)

        def listens():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port))

        until(listens)
        self._open_the_default_network()
        image = self.client("ec2").describe_images()["Images"][0]["ImageId"]
        files = {
            ".aws/credentials": "[default]\naws_access_key_id = own\naws_secret_access_key = own\n",
            ".aws/config": f"[default]\nregion = {_REGION}\nendpoint_url = {self._endpoint}\n",
            ".sky/catalogs/v8/aws/vms.csv": _MACHINES,
            ".sky/catalogs/v8/aws/images.csv": _IMAGES.format(region=_REGION, image=image),
            ".sky/catalogs/v8/aws/instance_quota_mapping.csv": (
                "InstanceType,OnDemandInstanceCode,SpotInstanceCode\n"
            ),
            ".sky/catalogs/v8/common/accelerators.csv": "AcceleratorName,Clouds\n",
        }
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)
        return {}

    def _open_the_default_network(self):
        """On AWS it has a route to the internet, which SkyPilot looks for."""
        ec2 = self.client("ec2")
        (table,) = ec2.describe_route_tables()["RouteTables"]
        gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
        ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=table["VpcId"])
        route = {"DestinationCidrBlock": "0.0.0.0/0", "GatewayId": gateway}
        ec2.create_route(RouteTableId=table["RouteTableId"], **route)

    def client(self, service):
        keys = {"aws_access_key_id": "own", "aws_secret_access_key": "own"}
        session = botocore.session.Session()
        return session.create_client(service, _REGION, endpoint_url=self._endpoint, **keys)

    def make_profile(self, name):
        iam = self.client("iam")
        iam.create_role(RoleName=name, AssumeRolePolicyDocument=json.dumps({}))
        iam.create_instance_profile(InstanceProfileName=name)
        iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)

    def machines(self):
        running = [{"Name": "instance-state-name", "Values": ["running"]}]
        found = self.client("ec2").describe_instances(Filters=running)["Reservations"]
        return [machine for reservation in found for machine in reservation["Instances"]]

    def cluster_file(self):
        """What SkyPilot has ready to copy to its newest machine as ~/.sky/sky_ray.yml."""
        newest = max(
            self.home.glob(".sky/generated/preempt-*.yml*"), key=lambda p: p.stat().st_mtime
        )
        (staged,) = yaml.safe_load(newest.read_text())["file_mounts"].values()
        texts = (path.read_text() for path in Path(staged).iterdir() if path.is_file())
        return next(text for text in texts if text.startswith("cluster_name:"))
