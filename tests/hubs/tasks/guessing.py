"""An OpenEnv server on the socket that it inherits. It runs in OpenEnv's own environment."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        self.secret = 700 + seed
        return Hint(hint="Guess my number.", metadata={"secret": self.secret})

    def step(self, action, timeout_s=None, **_):
        if action.number == self.secret:
            return Hint(hint="Right.", reward=1.0, done=True)
        hint = "Higher." if action.number < self.secret else "Lower."
        return Hint(hint=hint, reward=-0.25, metadata={"secret": self.secret})

    @property
    def state(self):
        return State()


uvicorn.run(create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=2), fd=int(sys.argv[1]), log_level="warning")
