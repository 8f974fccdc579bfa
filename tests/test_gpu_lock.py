"""The lock that lets a test have the GPU's memory to itself."""

import threading

from tests.support.gpu_lock import turn


def test_tests_share_the_gpu_unless_one_asks_to_be_alone(tmp_path):
    def enter(alone):
        with turn(tmp_path, alone=alone):
            order.append("alone" if alone else "shared")

    order = []
    with turn(tmp_path, alone=False):
        enter(False)
        lone = threading.Thread(target=enter, args=[True])
        lone.start()
        lone.join(0.1)
        order.append("left")
    lone.join()
    assert order == ["shared", "left", "alone"]
