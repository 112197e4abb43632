import pytest

from baton.settings import WorkerSettings
from baton.worker.advertising import advertised_host_of
from serving_core.errors import SetupError

NO_MACHINE = ["0.0.0.0", "::", "[::]", "0", "0.0", "0x0", "::0", "::ffff:0.0.0.0", "224.0.0.1", "255.255.255.255"]


@pytest.mark.parametrize("host", [*NO_MACHINE, " 0.0.0.0 ", "*", "10.0.0.5:7000", "http://node", "10.0.0.0/8", " "])
def test_what_no_peer_could_dial_is_refused(host):
    with pytest.raises(SetupError, match=r"--advertise-host .* own IP address or name"):
        advertised_host_of(WorkerSettings("redis://127.0.0.1", advertise_host=host))


@pytest.mark.parametrize("host", ["10.0.0.5", "127.0.0.1", "fd00::5", "[fd00::5]", "node-1.example", "baton_decode_1"])
def test_an_address_or_a_name_is_taken(host):
    assert advertised_host_of(WorkerSettings("redis://127.0.0.1", advertise_host=host)) == host.strip("[]")
