"""What a job asks for."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field

# The clouds whose spot notices a pod can watch for, with the seconds that each gives at best.
NOTICE_SECONDS = {"aws": 120, "azure": 30, "gcp": 30}
CLOUDS = tuple(NOTICE_SECONDS)

POD_VOLUME = "/workspace"
_RUNPODS_NOTICE = 5


class Stored(BaseModel):
    """The base of records on disk. It keeps the fields that a later release has added."""

    model_config = ConfigDict(frozen=True, extra="allow")


class Gpus(Stored):
    """The GPUs that a job asks for on each node."""

    count: int
    type: str | None = None


class Every(Stored):
    """The interval between checkpoints. With neither field, the runner chooses it."""

    steps: int | None = None
    seconds: float | None = None


class Spec(Stored):
    """A job's options, after its profile's were merged in.

    Sizes are bytes and times are seconds.
    """

    backend: str = "local"
    host: str | None = None
    hosts: list[str] = []
    provision: str | None = None
    release: str | None = None
    wake: str | None = None
    power_off: str | None = None
    cloud: str | None = None
    notice_url: str | None = None
    storage: str | None = None
    storage_role: str | None = None
    spot: bool = False
    infra: list[str] = []
    machine_credentials: list[str] = []
    volume: str | None = None
    context: str | None = None
    namespace: str | None = None
    node_selector: dict[str, str] = {}
    tolerations: list[str] = []
    priority_class: str | None = None
    shm: int | None = None
    pull_secrets: list[str] = []
    queue: str | None = None
    max_price: float | None = None
    max_cost: float | None = None
    price: float | None = None  # Dollars an hour for each node, as is the next.
    on_demand_price: float | None = None
    max_mem: int | None = None
    fallback_after: float = 900.0
    max_parallel: int = 4
    webhook: str | None = Field(default=None, exclude=True)  # Its address is its password.
    linger: float = 600.0
    max_unused: float = 7200.0
    watchdog: bool = True
    workdir: str | None = None
    control_socket: str | None = None
    setup: list[str] = []
    template: str | None = None
    scratch: str | None = None
    gpus: Gpus | None = None
    cpus: int | None = None
    mem: int | None = None
    disk: int | None = None
    nodes: int = 1
    ranks: int | None = None
    time: float | None = None
    max_time: float | None = None
    max_idle: float | None = None
    partition: str | None = None
    constraint: str | None = None
    account: str | None = None
    qos: str | None = None
    sbatch: list[str] = []
    image: str | None = None
    python: str | None = None
    requirements: str | None = None
    torch_build: str | None = None
    data: list[str] = []
    every: Every = Every()
    keep: int = 3
    max_restarts: int | None = None
    max_bundle: int = 2 << 30
    send: list[str] = []
    replay: list[str] = []
    include: list[str] = []
    env: dict[str, str] = {}
    secret: list[str] = []
    trust: bool = False  # What its rented machines write may run on the user's own.
    watch: list[str] = []

    @property
    def notice(self) -> float | None:
        """The seconds that an eviction gives a pod. Slurm and Kubernetes are asked for theirs."""
        if self.backend == "runpod" and self.spot:
            return _RUNPODS_NOTICE
        return NOTICE_SECONDS.get(self.cloud or "")

    @property
    def on_pods(self) -> bool:
        """Whether the job's machines come and go, so that each is prepared when it appears."""
        return self.backend in ("ssh", "runpod", "kubernetes", "skypilot")

    @property
    def rents(self) -> bool:
        """Whether machines are billed for as long as they are held, and not only for attempts."""
        return self.backend in ("ssh", "runpod", "skypilot")

    @property
    def is_a_strangers(self) -> bool:
        """Whether its machines are rented, and the user has not trusted them."""
        return self.rents and not self.trust

    @property
    def has_market_prices(self) -> bool:
        """Whether the backend knows each machine's price, so that the profile gives none."""
        return self.backend in ("runpod", "skypilot")

    @property
    def has_a_price(self) -> bool:
        """Whether the job's cost can be computed."""
        return bool(self.price) or self.has_market_prices

    @property
    def costs_money(self) -> bool:
        """Whether running the job may be billed, even at an unknown price."""
        return self.has_a_price or bool(self.provision)

    @property
    def may_lose_its_folder(self) -> bool:
        """Whether the job's folder is lost along with its worker."""
        return self.on_pods and not (self.backend == "kubernetes" and self.volume)

    @property
    def away(self) -> bool:
        """Whether the worker sees none of this machine's files."""
        return self.on_pods or bool(self.host)
