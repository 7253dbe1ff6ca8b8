"""Environments, as a user of TRL would write them. Tests name them by file."""

import asyncio
import functools
import os
import random
import sqlite3
import time


class Counter:
    def reset(self, target=6, **kwargs):
        self.count, self.target = 0, target
        return f" Reach {target}."

    def increment(self, step: int) -> int:
        """Adds to the count.

        Args:
            step: How much.

        Returns:
            The new count.
        """
        self.count += step
        return self.count

    @staticmethod
    def rules() -> str:
        """Tells the rules."""
        return "Count."

    @property
    def is_done(self):
        return self.count == self.target

    def get_reward(self) -> float:
        return float(self.is_done)

    def _helper(self, untyped):
        return untyped


class AsyncCounter:
    running = most_running = 0

    async def reset(self, **kwargs):
        self.count = 0

    async def increment(self, step: int) -> int:
        count = self.count
        AsyncCounter.running += 1
        AsyncCounter.most_running = max(AsyncCounter.most_running, AsyncCounter.running)
        await asyncio.sleep(0.05)
        AsyncCounter.running -= 1
        self.count = count + step
        return self.count

    async def get_reward(self):
        return self.count / 10

    async def aclose(self):
        self.count = None


class Database:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def reset(self, **kwargs):
        self.spins = 0

    def query(self, sql: str) -> int:
        return self.connection.execute(sql).fetchone()[0]

    def spin(self) -> None:
        while True:
            try:
                self.spins += 1
                time.sleep(0.01)
            except Exception:
                continue

    def close(self, door: str) -> str:
        return f"closed {door}"


class Dice:
    """Its prompt and its reward come from the global random numbers."""

    def reset(self, **kwargs):
        self.secret = random.random()
        return f"Roll {random.randint(1, 2)}"

    def get_reward(self):
        return self.secret + random.random()


class Fragile:
    """Holds a file for as long as it is open, and fails where its row says."""

    def reset(self, folder, fails, **kwargs):
        self.path, self.fails = f"{folder}/{os.getpid()}-{id(self)}", fails
        os.mknod(self.path)
        with open(f"{folder}/../resets", "a") as log:
            log.write("x")
        if fails == "reset":
            raise OSError("no sandbox")
        return {"long": "word " * 999, "number": 7}.get(fails)

    def get_reward(self):
        return 1 / (self.fails != "reward")

    def close(self):
        os.remove(self.path)
        if self.fails == "close":
            raise OSError("stuck")


class Unscored:
    def reset(self, **kwargs):
        pass


class Picky(Counter):
    def reset(self, level):
        pass


class Careless(Counter):
    def helper(self, untyped):
        return untyped


class Static:
    pass


make_counter = functools.partial(Counter)


def counts(environments, completions, log_extra, **kwargs):
    log_extra("results", [[turn["content"] for turn in turns if turn["role"] == "tool"] for turns in completions])
    return [environment.count for environment in environments]
