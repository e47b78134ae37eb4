import signal
import subprocess
import sys
import time

PROGRAM = """
import asyncio, sys, time
from rollout_service import clock

async def main():
    began = time.monotonic(), clock.now()
    async with clock.timeout(2):
        print(flush=True)
        await asyncio.to_thread(sys.stdin.readline)
    assert time.monotonic() - began[0] > 2 > clock.now() - began[1]
    try:
        async with clock.timeout(0.01):
            await asyncio.Event().wait()
    except TimeoutError:
        print("timed out")

asyncio.run(main())
"""


def test_a_deadline_does_not_pass_while_the_process_is_suspended():
    process = subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(signal.SIGSTOP)
    time.sleep(2.1)
    process.send_signal(signal.SIGCONT)
    time.sleep(0.1)
    assert process.communicate(b"\n", timeout=60)[0] == b"timed out\n"
