"""Runs the passes that make a plan."""

from collections.abc import Collection, Container, Iterable
from dataclasses import replace
from typing import NamedTuple

from tnn._config.connections import OUTPUT
from tnn._graph.lowering import lower
from tnn._graph.wiring import Wiring
from tnn._plan import allocation
from tnn._plan.commands import Ages, Assign, Carry, Clear, Command, DropWeights, OuterProducts, Plan, Scatter, Stage
from tnn._plan.dfs import DepthFirst, Visit
from tnn._plan.fused import schedule_fused
from tnn._plan.layout import Capacity, Layout, SideBySide
from tnn._plan.merging import merge_products
from tnn._plan.recompute import StoreOrRecompute
from tnn._plan.scans import Scan, with_backward_scans, with_forward_scans
from tnn._plan.staging import Stager
from tnn._plan.stores import CONTEXTS, SEEDS, STATE_SEEDS, Store, View
from tnn._plan.tasks import Task, find_tasks
from tnn._primitives.backward import Backward, differentiate
from tnn._primitives.checks import Faults, add_faults
from tnn._primitives.dataflow import Dataflow, in_order
from tnn._primitives.node import Builder, Node
from tnn._primitives.small_weights import SmallWeights
from tnn._primitives.time import COUNTED, Carried, SeedKey
from tnn._primitives.types import PER_SEQUENCE, Key

PASSES = {
    "push_slices": "add a cell's gates up where they are used",
    "merge_products": "one product for the weights that share an input",
    "fuse_pointwise": "keep chains of arithmetic in registers",
    "shrink_stores": "one step of memory for what a loop uses at once",
    "share_stores": "one place for stores whose lifetimes do not overlap",
    "loop_kernels": "one launch for a whole loop",
    "chain": "on the native runtime, run a small call in the caller's thread alone",
    "wavefront": "on the native runtime, with two threads or more for each row, run commands side by side",
    "recompute": "work cheap values out again, and store only the dear ones",
    "scan": "keep only the last steps of a large state, and replay it for the backward pass",
}

_KEPT_APART = 8 << 20  # floats: commands that share a place cannot run side by side, which is worth this much memory


class PlannerOptions(NamedTuple):
    schedule: str = "fused"
    disabled: frozenset[str] = frozenset()
    keeps_subnormals: bool = False  # Even if no constant is one.
    small: SmallWeights = SmallWeights()

    def runs(self, name: str) -> bool:
        return self.schedule == "fused" and name not in self.disabled


class Request(NamedTuple):
    """What a forward pass must compute, and which backward passes may follow it."""

    train: bool
    outputs: tuple[Key, ...]
    seedable: tuple[Key, ...] = ()  # It keeps what the gradients of any of these outputs need.
    through_state: bool = False  # The same for gradients into and out of the carried state.
    wrt_inputs: bool = True  # Whether the inputs' gradients may be asked for,
    wrt_contexts: bool = True  # and the contexts'.


class GradientRequest(NamedTuple):
    """What a backward pass must compute, besides the parameters' gradients."""

    seeds: tuple[SeedKey, ...]
    wrt_inputs: bool = False
    wrt_state: bool = False
    wrt_contexts: bool = False


class Planner:
    """Plans one request's forward pass as it is made, and each backward pass when that is first asked for."""

    def __init__(
        self,
        wiring: Wiring,
        layout: Layout,
        options: PlannerOptions,
        request: Request,
        capacity: Capacity,
        largest_buffer: int,  # floats
        side_by_side: bool,  # Whether commands may run so.
    ) -> None:
        self._layout, self._options, self._request = layout, options, request
        self._capacity, self._largest_buffer = capacity, largest_buffer
        self._unshared = _KEPT_APART * (side_by_side and options.runs("wavefront"))
        self._is_dfs = options.schedule == "dfs"
        self._by_node = bool(wiring.own_reads())
        self._order: list[Visit] = []
        self._scans: list[Scan] = []
        self._backwards: dict[tuple[SeedKey, ...], Backward] = {}
        self._plans: dict[GradientRequest, Plan] = {}

        carried = [Carried(port) for port in layout.state.ports if request.through_state]
        wanted = request.wrt_inputs, request.through_state, request.wrt_contexts and bool(wiring.contexts)
        widest = GradientRequest((*request.seedable, *carried), *wanted)
        losses = [key for key in wiring.losses if key in request.seedable]
        self.likeliest: GradientRequest | None = None
        """The backward pass whose kernels are built together with the forward pass's."""
        if widest.seeds:
            self.likeliest = widest if request.through_state else GradientRequest(tuple(losses) or request.seedable)

        builder = Builder(share=not self._is_dfs, push_slices=options.runs("push_slices"))
        self._dataflow = lower(wiring, request.train, builder, COUNTED in request.outputs)
        self._faults = Faults()
        self._faults = add_faults(self._dataflow, self._forward_roots(), OUTPUT)
        self._keeps_subnormals = options.keeps_subnormals or any(node.primitive.is_subnormal for node in builder.nodes)
        if options.runs("merge_products"):
            self._dataflow = merge_products(self._dataflow, self._forward_roots())
        if options.runs("scan"):
            steps = {name: store.steps for name, store in layout.state.stores.items()}
            self._dataflow, self._scans = with_forward_scans(self._dataflow, self._outputs + request.seedable, steps)
        self._forward = self._plan_forward(self._needed_by(widest) if widest.seeds else [])

    def plan(self, gradients: GradientRequest | None = None) -> Plan:
        """With that backward pass: by default the likeliest, if there can be any."""
        gradients = gradients or self.likeliest
        if gradients is None:
            return self._forward
        if gradients not in self._plans:
            self._plans[gradients] = self._plan_backward(gradients)
        return self._plans[gradients]

    @property
    def _outputs(self) -> tuple[Key, ...]:
        return self._request.outputs + self._faults.outputs

    def _ports(self) -> list[Node]:
        """The nodes that are read from outside the forward pass, or that `dfs` promises a store."""
        dataflow = self._dataflow
        ports = [dataflow.outputs[key] for key in self._outputs]
        ports += [dataflow.taps[name] for name in self._layout.state.stores]
        return [*ports, *dataflow.ports.values(), *dataflow.outputs.values()] if self._is_dfs else ports

    def _forward_roots(self) -> list[Node]:
        seedable = [self._dataflow.outputs[key] for key in self._request.seedable]
        return [*self._ports(), *seedable, *self._dataflow.updates]

    def _forward_nodes(self) -> set[Node]:
        return set(self._dataflow.ancestors(self._forward_roots()))

    def _differentiate(self, gradients: GradientRequest) -> Backward:
        """The seeds alone decide the nodes. Those that lead to nothing that is wanted are never planned."""
        if gradients.seeds not in self._backwards:
            seeds, regions = gradients.seeds, {node: scan for scan in self._scans for node in scan.members}
            state = self._layout.state
            carried = {port: state.stores[port].steps for port in state.ports if self._request.through_state}
            self._backwards[seeds] = differentiate(self._dataflow, seeds, carried, regions)
        backward = self._backwards[gradients.seeds]
        inputs, delays = backward.inputs if gradients.wrt_inputs else {}, backward.delays if gradients.wrt_state else []
        contexts = backward.contexts if gradients.wrt_contexts else []
        wanted = replace(backward, inputs=inputs, delays=delays, contexts=contexts, ports={})
        if backward.ports:
            reached = set(backward.dataflow.ancestors(wanted.roots))
            wanted.ports = {name: node for name, node in backward.ports.items() if node in reached}
        return wanted

    def _needed_by(self, gradients: GradientRequest) -> list[Node]:
        """The forward pass's nodes that a backward pass reads."""
        forward, backward = self._forward_nodes(), self._differentiate(gradients)
        read = backward.dataflow.ancestors(backward.roots, known=forward)
        return [node for node in read if node in forward]

    def _plan_forward(self, needed_later: list[Node]) -> Plan:
        dataflow, layout, ports = self._dataflow, self._layout, self._ports()
        tasks = self._tasks(dataflow, ports, [*dataflow.updates, *needed_later], self._scans)
        stager = self._stager = Stager(dataflow, tasks, layout, self._capacity)
        for scan in self._scans:
            stager.rings |= scan.rings(dataflow, min(layout.lookahead, self._capacity.steps))
            for state in scan.states_to_save(dataflow, needed_later):
                stager.keep_checkpoints(state)
        if self._is_dfs:
            depth_first = DepthFirst(tasks, set(dataflow.ancestors(ports)), self._by_node)
            self._order = depth_first.order(self._capacity.steps)
            commands = depth_first.schedule(self._order, stager)
        else:
            commands = schedule_fused(tasks, stager, self._scans)
        choices = self._store_or_recompute(dataflow, stager)
        kept = choices.keep_for(needed_later)
        stager.finish()
        self._kept = {node: stager.view(node) for node in in_order(kept)}

        plan = Plan(layout, self._capacity, stored=list(choices.stored), recomputed=list(choices.recomputed))
        plan.intake = [Ages(rate=rate) for rate in layout.feeds if rate != PER_SEQUENCE]
        plan.outputs = {key: stager.view(dataflow.outputs[key]) for key in self._outputs}
        plan.faults, plan.keeps_subnormals = self._faults, self._keeps_subnormals
        plan.small = self._options.small
        plan.ports = {name: stager.view(node) for name, node in dataflow.ports.items() if self._is_dfs}
        pairs = [(stager.view(dataflow.taps[name]).store, state) for name, state in layout.state.stores.items()]
        for rate in sorted({state.rate for _, state in pairs}):
            own = [(store, state) for store, state in pairs if state.rate == rate]
            plan.forward.append(Carry(own, saves=False, rate=rate))
            plan.commit.append(Carry(own, saves=True, rate=rate))
        plan.forward += _dropping(stager)
        for command in commands:
            (plan.commit if isinstance(command, Assign) else plan.forward).append(command)

        plan.stores = stager.stores
        if layout.contexts.pitch:
            plan.kept[CONTEXTS] = self._capacity.rows * layout.contexts.pitch
        lasting = {view.store for view in (*self._kept.values(), *plan.ports.values(), *stager.saved.values())}
        lasting.update(stager.dropped.values() if self.likeliest else ())
        self._place(plan, stager.stores, [*plan.forward, *plan.commit], plan.outputs.values(), lasting)
        return plan

    def _plan_backward(self, gradients: GradientRequest) -> Plan:
        backward, scans = self._differentiate(gradients), self._scans
        if scans:
            backward, scans = with_backward_scans(backward, self._forward_nodes(), scans)
        dataflow, results = backward.dataflow, backward.results
        outputs = [key for key in gradients.seeds if not isinstance(key, Carried)]
        seeds = SideBySide(SEEDS, {key: dataflow.outputs[key].width for key in outputs})
        for key, view in seeds.views.items():
            view.store.rate = dataflow.outputs[key].type.rate or 1
        seed_spaces = {SEEDS: self._capacity.steps * self._capacity.rows * seeds.pitch}
        if len(outputs) < len(gradients.seeds):
            seed_spaces[STATE_SEEDS] = self._capacity.rows * self._layout.state.seeds.pitch
        tasks = self._tasks(dataflow, results, backward.parameters, scans, given=self._kept)
        stager = Stager(dataflow, tasks, self._layout, self._capacity)
        stager.start_from(self._kept, self._stager, seeds.views)
        for scan in scans:
            stager.rings |= scan.rings(dataflow)
        if self._is_dfs:
            depth_first = DepthFirst(tasks, set(dataflow.ancestors(results, self._kept)), self._by_node)
            order = depth_first.order(self._capacity.steps) if self._by_node else self._order[::-1]
            commands = depth_first.schedule(order, stager)
        else:
            commands = schedule_fused(tasks, stager, scans)
        choices = self._store_or_recompute(dataflow, stager)
        stager.finish()

        forward = self._forward
        plan = replace(
            forward,
            backward=[*_dropping(stager), *_with_gradients_cleared(commands, stager)],
            seeds=seeds,
            input_gradients={key: stager.view(node) for key, node in backward.inputs.items()},
            delay_gradients=[(read, stager.view(node)) for read, node in backward.delays],
            context_gradients=[(context, stager.view(node)) for context, node in backward.contexts],
            port_gradients={name: stager.view(node) for name, node in backward.ports.items()},
            scratch=forward.scratch | seed_spaces,
            stored=[*forward.stored, *choices.stored],
            recomputed=list(dict.fromkeys([*forward.recomputed, *choices.recomputed])),
        )
        plan.stores = [*forward.stores, *stager.stores]
        self._place(plan, stager.stores, plan.backward, map(stager.view, results))
        return plan

    def _tasks(
        self, dataflow: Dataflow, ports: list[Node], roots: list[Node], scans: list[Scan], given: Container[Node] = ()
    ) -> list[Task]:
        live = dataflow.ancestors([*ports, *roots], known=given)
        computed = (node for node in live if node not in given)
        if self._is_dfs:
            ports = ports + [argument for node in computed for argument in node.args if argument.owner != node.owner]
        elif not self._options.runs("fuse_pointwise"):
            ports = ports + [node for node in computed if node.args]
        ports = ports + [node for scan in scans for node in scan.tasks(dataflow)]
        return find_tasks(dataflow, live, ports, given)

    def _store_or_recompute(self, dataflow: Dataflow, stager: Stager) -> StoreOrRecompute:
        choices = StoreOrRecompute(dataflow, stager.in_memory, stager.rings, self._options.runs("recompute"))
        choices.settle(stager.drafts)
        return choices

    def _place(
        self,
        plan: Plan,
        stores: list[Store],
        commands: list[Command],
        results: Iterable[View],
        lasting: Collection[Store] = (),
    ) -> None:
        """Give one direction's stores their memory. Those that are `lasting` are the frame's own."""
        read_later, passing = {view.store for view in results}, [store for store in stores if store not in lasting]
        if self._options.runs("shrink_stores"):
            allocation.shrink_transients(passing, commands, read_later)
        shares = self._options.runs("share_stores") and sum(store.size for store in passing) > self._unshared
        lifetimes = allocation.lifetimes(passing, commands, read_later) if shares else allocation.all_at_once(passing)
        for space, size in allocation.allocate(lifetimes, "work", self._largest_buffer).items():
            plan.scratch[space] = max(size, plan.scratch.get(space, 0))
        kept = allocation.all_at_once([store for store in stores if store in lasting])
        plan.kept |= allocation.allocate(kept, "kept", self._largest_buffer)


def _dropping(stager: Stager) -> list[Command]:
    """Fill the dropped weights that are new to this direction. A gradient can need a product that no output did."""
    values = stager.layout.parameters.values
    new = [(key, store) for key, store in stager.dropped.items() if store in stager.stores]
    return [DropWeights(values[name], mask, store, adds=False) for (name, mask), store in new]


def _with_gradients_cleared(commands: list[Command], stager: Stager) -> list[Command]:
    """The whole backward pass: each parameter's gradient is overwritten by its first product, or else cleared first."""
    parameters = stager.layout.parameters
    # An embedding tied to a product goes after it, so that the product can overwrite the gradient.
    commands = sorted(commands, key=lambda command: isinstance(command, Scatter))
    for (name, mask), store in stager.dropped_gradients.items():
        commands.append(DropWeights(store, mask, parameters.gradients[name], adds=True))
    own_sums = [*stager.dropped_gradients.values(), *stager.sums]
    touched: set[Store] = set(own_sums)
    overwritten: set[Store] = set()
    for command in commands:
        if isinstance(command, OuterProducts):
            for block in command.blocks:
                command.overwrites.append(block.store not in touched and block.size == block.store.size)
                overwritten.update([block.store] * command.overwrites[-1])
        if isinstance(command, Stage):
            touched.update(view.store for view in command.writes())
    cleared = [(parameters.gradients[name], parameters.seen.get(name)) for name in parameters.learned]
    clears = [
        Clear([pair for pair in cleared if pair[0] not in overwritten]),
        Clear([(store, None) for store in own_sums], always=True),
    ]
    return [*(clear for clear in clears if clear.stores), *commands]
