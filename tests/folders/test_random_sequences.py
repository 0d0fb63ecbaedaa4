"""Random commands, kills and races, with the user's own `rm`, `mv` and `cp` between them.

After each step, every model that the user has not removed must load with its own config.
HPTIO_SEQUENCES sets how many sequences run.
"""

import itertools
import json
import os
import random
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest

import hptio
from hptio.integrations.transformers.folders import TRAINER_STATE, rotate
from tests.support import bits, weights
from tests.support.faults import SCALE, fork, killed, wait

SEQUENCES, GROUPS, STEPS = int(os.environ.get("HPTIO_SEQUENCES", 24 * SCALE)), 4, 14
PLACES = [f"{parent}/checkpoint-{n}" for parent in ("run", "shelf") for n in (1, 2, 3)]
#: What a command may answer instead of doing its work.
REFUSALS = (hptio.HptioError, FileExistsError, FileNotFoundError)


@cache
def tree(version):
    """Most of it is frozen, so that a delta pays and tensors could be shared."""
    return {f"w{n}": weights(3000, seed=version if n == 3 else 1000 + n) for n in range(4)}


def version_of(found):
    (version,) = (n for n in range(100) if bits(found["w3"]) == bits(tree(n)["w3"]))
    assert {name: bits(each) for name, each in found.items()} == {
        name: bits(each) for name, each in tree(version).items()
    }
    return version


class Model(NamedTuple):
    weights: int
    config: int | None
    #: Whether the user has given it a base. No other model may ever need a second file.
    has_base: bool = False


class Command(NamedTuple):
    name: str
    run: Callable
    #: From the models by place to those afterwards. Raises `KeyError` if it could not succeed.
    effect: Callable = dict
    #: The places whose models it may remove.
    rotates: tuple = ()


def observed(root, places):
    """By place, the versions of the weights and of the config. None where a base is lacking."""
    found = {}
    for place in places:
        if (folder := root / place).is_dir():
            try:
                version = version_of(hptio.load(folder, framework="numpy"))
            except hptio.BaseMismatchError:
                found[place] = None
            except hptio.FormatError as error:
                assert "holds no weights" in str(error)
            else:
                config = folder / "config.json"
                found[place] = version, json.loads(config.read_text()) if config.exists() else None
    return found


class World:
    def __init__(self, root, seed, patch):
        self.root, self.rng, self.patch, self.log = root / "world", random.Random(seed), patch, []
        self.versions, self.models = itertools.count(), {}
        self.store = hptio.Store(root / "store")
        self.store.create()
        for parent in ("run", "shelf"):
            (self.root / parent).mkdir(parents=True)
        patch.setenv("XDG_STATE_HOME", str(root / "state"))

    def some(self):
        return self.rng.choice(sorted(self.models.keys() - {"steps"}) or PLACES)

    def layout(self, may_be_delta=True):
        options = {"format": self.rng.choice(["hpt", "safetensors", "safetensors", "torch"])}
        options["max_shard_size"] = self.rng.choice([None, None, 12_000, 24_000])
        if may_be_delta and self.models and self.rng.random() < 0.35:
            options |= {"format": "hpt", "base": self.base()}
        return options

    def base(self):
        steps = sorted((self.root / "steps").glob("step-*"))
        return (
            self.rng.choice(steps) if steps and self.rng.random() < 0.3 else self.root / self.some()
        )

    def save(self):
        place, version, options = self.rng.choice(PLACES), next(self.versions), self.layout()

        def effect(models):
            config = models[place].config if place in models else None
            return models | {place: Model(version, config, "base" in options)}

        run = partial(hptio.save, tree(version), f"{self.root / place}/", **options)
        return Command(f"save {version} {place} {options}", run, effect)

    def copy(self):
        name = self.rng.choice(["convert", "convert", "merge", "pack", "pack", "unpack"])
        src, dest, options = self.some(), self.rng.choice(PLACES), {}
        if name in ("convert", "merge"):
            options = self.layout(may_be_delta=name == "convert")
        elif name == "pack" and self.rng.random() < 0.3:
            options = {"base": self.base()}
        options["force"] = self.rng.random() < 0.85

        def effect(models):
            model, old = models[src], models.get(dest, Model(0, None))
            config = old.config if model.config is None else model.config
            has_base = "base" in options or (src == dest and model.has_base)
            return models | {dest: Model(model.weights, config, has_base)}

        source = [self.root / src] * 2 if name == "merge" else self.root / src
        run = partial(getattr(hptio, name), source, f"{self.root / dest}/", **options)
        return Command(f"{name} {src} {dest} {options}", run, effect)

    def in_place(self):
        name = self.rng.choice(["pack", "pack", "unpack"])
        place = self.rng.choice(["", "run", self.some(), self.some()])
        return Command(f"{name} {place}", partial(getattr(hptio, name), self.root / place))

    def shelving(self):
        name = self.rng.choice(["add", "add", "add", "restore", "remove"])
        place = self.rng.choice(["", "run", "shelf", self.some()])

        def remove():
            """The store is asked for every object, and must refuse those that a model needs."""
            for member in self.store.list():
                with suppress(hptio.FormatError):
                    self.store.remove(member.id)

        run = remove if name == "remove" else partial(getattr(self.store, name), self.root / place)
        return Command(f"store {name} {place}", run)

    def rotation(self):
        kept = self.some()
        others = tuple(p for p in PLACES if p != kept and Path(p).parent == Path(kept).parent)
        run = partial(rotate, self.root / kept, self.rng.choice([1, 2]), None)
        return Command(f"rotate {kept}", run, rotates=others)

    def step(self):
        """The newest step of a manager's run is one more model."""
        version = next(self.versions)

        def run():
            with hptio.CheckpointManager(self.root / "steps", keep=1, full_every=2) as manager:
                manager.save(version, tree(version))

        def effect(models):
            return models | {"steps": Model(version, None)}

        return Command(f"step {version}", run, effect)

    def command(self):
        kinds = [self.save] * 3 + [self.copy] * 5 + [self.in_place] * 3 + [self.rotation, self.step]
        return self.rng.choice(kinds + [self.shelving] * 5)()

    def look(self, root, is_noticed=False):
        """Unless `is_noticed`, looking tells hptio of no delta."""
        with self.patch.context() as patch:
            if not is_noticed:
                patch.setenv("XDG_STATE_HOME", str(self.root.with_name("other state")))
            return observed(root, [*PLACES, "steps"])

    def expect(self, outcomes, commands, root=None):
        found = self.look(root or self.root)
        gone = {place for each in commands for place in each.rotates if place not in found}
        for models in outcomes:
            models = {place: model for place, model in models.items() if place not in gone}
            if found == {place: model[:2] for place, model in models.items()}:
                # Which of two outcomes it is may not show in the values.
                flags = {p: any(o[p].has_base for o in outcomes if p in o) for p in models}
                self.models = {p: m._replace(has_base=flags[p]) for p, m in models.items()}
                return
        raise AssertionError(f"found {found}, expected one of {outcomes}")

    def after(self, *commands):
        """The models after the commands, if they can all succeed in this order."""
        models = self.models
        try:
            for each in commands:
                models = each.effect(models)
        except KeyError:
            return []
        return [models]

    def alone(self):
        command = self.command()
        self.log.append(f"{command.name}: {(is_done := succeeds(command))}")
        self.expect(self.after(*[command] * is_done), [command])

    def kill(self):
        command, changes, last = self.command(), itertools.count(), self.rng.randrange(12)

        def is_due(_, call, args):
            return (
                call in ("rename", "replace", "unlink")
                and ".tmp/" not in str(args[-1])
                and next(changes) == last
            )

        self.log.append(f"{command.name}: killed at {last}")
        killed(partial(succeeds, command), is_due)
        # Looking would finish the write, and the next step is to meet it unfinished.
        copy = shutil.copytree(self.root, self.root.with_name("copy"), symlinks=True)
        self.expect([self.models, *self.after(command)], [command], copy)
        shutil.rmtree(copy)

    def race(self):
        commands = [self.command(), self.command()]
        children = [fork(lambda each=each: succeeds(each) or os._exit(3)) for each in commands]
        statuses = list(map(wait, children))
        self.log.append(f"{[each.name for each in commands]}: {statuses}")
        assert set(statuses) <= {0, 3}
        done = [each for each, status in zip(commands, statuses, strict=True) if status == 0]
        outcomes = [each for order in itertools.permutations(done) for each in self.after(*order)]
        # Rotation may have made room for a new model, which then has no earlier config.
        for place in (p for each in commands for p in each.rotates if p in self.models):
            before, self.models = self.models, {p: m for p, m in self.models.items() if p != place}
            outcomes += self.after(*done)
            self.models = before
        self.expect(outcomes, commands)

    def by_hand(self):
        name, src = self.rng.choice(["rm", "mv", "cp", "edit"]), self.some()
        free = [place for place in PLACES if not (self.root / place).exists()]
        if src not in self.models or not free:
            return
        dest, models = self.rng.choice(free), dict(self.models)
        self.log.append(f"{name} {src} {dest}")
        if name == "edit":
            self.look(self.root)
            return self.write_config(src)
        if name == "cp":
            copy = self.rng.choice([shutil.copy, shutil.copy2])
            shutil.copytree(self.root / src, self.root / dest, True, copy_function=copy)
            if any(path.is_symlink() for path in (self.root / dest).iterdir()):
                self.store.add(self.root / dest)  # A copied link is known once it has been added.
            models[dest] = models[src]
        elif name == "mv":
            os.rename(self.root / src, self.root / dest)
            models[dest] = models.pop(src)
        else:
            shutil.rmtree(self.root / src)
            del models[src]
        # A delta that has moved beyond its neighbours is known again once it has been opened.
        is_far = name != "rm" and Path(src).parent != Path(dest).parent
        for place, found in self.look(self.root, is_noticed=is_far).items():
            if found is None:
                assert models.pop(place).has_base
                shutil.rmtree(self.root / place)
        self.expect([models], [])

    def write_config(self, place):
        (self.root / place / "config.json").write_text(str(version := self.models[place].weights))
        (self.root / place / TRAINER_STATE).write_text("{}")
        self.models[place] = self.models[place]._replace(config=version)

    def live(self):
        for place in self.rng.sample(PLACES, 3):
            version, options = next(self.versions), self.layout()
            hptio.save(tree(version), f"{self.root / place}/", **options)
            self.models[place] = Model(version, None, "base" in options)
            self.write_config(place)
        for _ in range(STEPS):
            self.rng.choice([self.alone] * 3 + [self.kill, self.by_hand] * 2 + [self.race])()
        self.store.verify()
        self.store.restore(self.root)
        shutil.rmtree(self.store.root)
        self.expect([self.models], [])


def succeeds(command):
    try:
        command.run()
    except REFUSALS:
        return False
    return True


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_model_is_lost(tmp_path, monkeypatch, group):
    warnings.simplefilter("ignore", hptio.HptioWarning)
    for seed in range(group, SEQUENCES, GROUPS):
        world = World(root := tmp_path / str(seed), seed, monkeypatch)
        try:
            world.live()
        except BaseException as error:
            error.add_note("\n".join([f"seed {seed}", *world.log]).replace(str(world.root), ""))
            raise
        shutil.rmtree(root)
