from machine import CAPACITY, run_machine
from tensord_server import Server


def test_the_store_behaves_as_a_dict_of_arrays(transport):
    with Server({"cpu": CAPACITY}) as server:
        run_machine(server, transport)
