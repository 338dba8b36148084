"""How badly things go in one seed. Each has its own mix, as a fault is often hidden by another."""

from collections import Counter

from tests.simulation import world

# The highest odds: for each message, each statement of the server's, or each step on a host.
ODDS = {
    "drop": 0.2,
    "repeat": 0.2,
    "delay": 0.2,
    "pause": 0.2,
    "server crash": 0.003,
    "database crash": 0.002,
    "worker crash": 0.03,
    "power cut": 0.006,
    # For each start of a job with a lease. By chance alone, a partition would seldom outlast one.
    "long partition": 0.5,
}


class Weather:
    def __init__(self):
        chance = world.now.chance
        self._odds = {name: most * chance.random() for name, most in ODDS.items() if chance.random() < 0.6}
        self.is_calm, self.counts, self.mishaps = True, Counter(), set()
        self.process = world.Process()

    def strikes(self, name):
        return not self.is_calm and name in self._odds and world.now.happens(self._odds[name])

    def count(self, fault):
        self.counts[fault] += 1
        world.now.note(fault)

    def later(self, delay_s, call, *arguments):
        self.process.spawn(lambda: (world.now.sleep(delay_s), call(*arguments)))

    def befall(self, server, host):
        """One fault that lasts."""
        chance, lasts_s = world.now.chance, world.now.chance.uniform(3, 50)
        until_s = world.now.time_s + lasts_s
        match chance.randrange(8):
            case 0 | 1:
                self.count("partition")
                host.cut_until_s = until_s
            case 2 if host.is_on:
                self.count("host frozen")
                host.excuse("frozen")
                host.thaws_s = until_s
            case 3:
                self.count("disk full")
                self.mishaps.add("disk full")
                host.full_until_s = until_s
            case 4:
                self.count("server's clock set")
                server.clock_error_s = chance.uniform(-3600, 3600)
            case 5:
                host.kill_supervisor()
            case 6:
                host.kill_worker(lasts_s)
            case 7:
                server.crash(lasts_s)
