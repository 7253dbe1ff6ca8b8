"""A game for `rl.environment`: find a secret number from hints. A row has the `secret`."""

HIGHEST = 7
TRIES = 3  # just enough, for a player who halves the range each time


class Guessing:
    def reset(self, secret: int, **row: object) -> str:
        self.secret = secret
        self.tries = 0
        self.is_won = False
        return f"Find my number, from 1 to {HIGHEST}. You have {TRIES} tries."

    def guess(self, number: int) -> str:
        """Try a number.

        Args:
            number: Your guess.
        """
        if self.is_won or self.tries == TRIES:
            raise ValueError("the game is over")
        self.tries += 1
        self.is_won = number == self.secret
        if self.is_won:
            return "right"
        return "higher" if self.secret > number else "lower"

    def get_reward(self) -> float:
        return float(self.is_won)
