import asyncio

from skyrl_train.generators.samplers import Lockstep


class Recorder:
    def __init__(self):
        self.order = []

    async def sample(self, prompt_ids, params):
        self.order.append(prompt_ids)


async def test_requests_go_in_waves_and_in_order_whatever_the_delays():
    recorder = Recorder()
    lockstep = Lockstep(recorder, 3)

    async def episode(index, delays):
        for turn, delay in enumerate(delays):
            await asyncio.sleep(delay)
            await lockstep.sampler_for(index).sample((turn, index), None)
        lockstep.finish()

    await asyncio.gather(episode(0, [0.02, 0.01]), episode(1, [0.01]), episode(2, [0, 0, 0]))
    assert recorder.order == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 2), (2, 2)]
