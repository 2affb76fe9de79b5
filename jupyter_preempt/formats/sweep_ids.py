"""The id of a sweep's member is the sweep's id and three digits."""


def member_id(sweep_id: str, number: int) -> str:
    """The id of a sweep's member with this number."""
    return f"{sweep_id}{number:03}"


def sweep_id_of(member_id: str) -> str:
    """The id of the sweep that a member with this id belongs to."""
    return member_id[:-3]


def shared_by(member_url: str) -> str:
    """The folder that a sweep's members share in a bucket, from the address of a member's own."""
    return f"{member_url[:-3]}-bundle"


def number_of(member_id: str) -> int:
    """A member's number within its sweep."""
    return int(member_id[-3:])
