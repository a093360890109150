//! Planning: the stages that turn settings into tables.

use std::sync::Arc;
use xorfabric_proto::overlay::{Group, Overlay};

use xorfabric_proto::congestion::Signal;
use xorfabric_proto::faults::{LinkId, Links, Report, Update};
use xorfabric_proto::planning::NodeMechanisms;
use xorfabric_proto::random::Rng;
use xorfabric_proto::settings::{Drain, FlowControl, Resolved, Routing, Settings};
use xorfabric_proto::table::{Common, Int, RouterTable, Selection, Tables};
use xorfabric_proto::wire::{self, int};
use xorfabric_proto::{Bytes, HostId, Invalid, Lane, LanePlan, NodeId, Time};

use crate::decoding::{Atlas, Reservations};
use crate::disjoint::Disjoint;
use crate::planner::{Planner, Survey};
use crate::routing::Routings;
use crate::topology::{Pattern, Topology};
use crate::usual::Usual;
use crate::{
    Channel, Demand, Levels, Paths, Prediction, Proof, Reduction, Stall, bound, buffers,
    congestion, decoding, faults, marking, mechanisms, multi_process, partition, paths, profiles,
    rccc, reduction, reliable, repair, routing, steering, timers, unused,
};

/// The allowed MTUs in bytes, from what every IPv4 host must accept (RFC 791) to the usual jumbo frame.
const MTUS: std::ops::RangeInclusive<u64> = 576..=9000;
pub(crate) const USUAL_TTL: u8 = 64;
/// Paths around faults are seldom more than this many times as long as the longest known path.
const DETOUR_FACTOR: usize = 3;
/// INT has room for paths that are this many times as long as the longest path without faults.
const INT_DETOUR_FACTOR: usize = 2;
/// The total bytes, with headers, of the packets that an offloaded frame of 64 kB is segmented into.
const LONGEST_OFFLOADED: Bytes = Bytes::new(80_000);

/// A fabric that is ready to run.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The settings, with every default filled in.
    pub settings: Resolved<Settings>,
    /// The tables that the nodes install.
    pub tables: Tables,
    /// The proof's findings on deadlock and reachability, in the worst of the states that the faults reach.
    pub proof: Proof,
    /// The start time of the first state whose tables have the cycle in `proof`.
    pub cycle_from: Time,
    /// The number of states (sets of failed links) that the faults reach.
    pub state_count: usize,
    /// Settings that were accepted, but may not do what was meant.
    pub warnings: Vec<String>,
    /// The levels that say which hosts are near each other. Broadcast trees are built from them.
    pub levels: Levels,
    /// The links that have failed in each state, from the start on.
    states: Vec<Links>,
    planner: Arc<Planner>,
    atlas: Arc<Atlas>,
    disjoint: Option<Arc<Disjoint>>,
    reductions: Vec<(Reduction, Group)>,
}

/// A plan that has yet to get its seed. The fields are those of [`Plan`].
#[derive(Clone)]
pub(crate) struct Draft {
    /// The settings before any default was filled in.
    written: Settings,
    settings: Settings,
    tables: Tables,
    proof: Proof,
    cycle_from: Time,
    warnings: Vec<String>,
    levels: Levels,
    /// The default for the delay that coding and repair may each add.
    budget: Time,
    states: Vec<Links>,
    planner: Arc<Planner>,
    atlas: Arc<Atlas>,
    disjoint: Option<Arc<Disjoint>>,
}

impl Draft {
    /// Returns the plan for this `seed`. Transports and queue policies are told the seed, so they come last.
    pub(crate) fn finish(self, seed: u64, nodes: &dyn NodeMechanisms) -> Result<Plan, Invalid> {
        let Self { mut settings, mut tables, mut warnings, .. } = self;
        settings.seed = seed;
        tables.common.seed = seed;
        mechanisms::set_transports(&mut settings.transport, &mut tables, nodes)?;
        mechanisms::set_queues(&mut settings, &mut tables, nodes)?;
        warnings.extend(unused::warnings(&self.written, &tables, self.budget));
        Ok(Plan {
            settings: Resolved::seal(settings),
            tables,
            proof: self.proof,
            cycle_from: self.cycle_from,
            state_count: self.states.len(),
            warnings,
            levels: self.levels,
            states: self.states,
            planner: self.planner,
            atlas: self.atlas,
            disjoint: self.disjoint,
            reductions: Vec::new(),
        })
    }
}

impl Plan {
    /// Checks `settings` and builds their tables. Tables that can deadlock are no error here: see
    /// [`Self::deadlock`].
    pub fn new(
        settings: Settings,
        routings: &Routings,
        nodes: &dyn NodeMechanisms,
    ) -> Result<Self, Invalid> {
        let seed = settings.seed;
        Self::draft(settings, routings, nodes)?.finish(seed, nodes)
    }

    /// Does all stages of [`Self::new`] in which the seed plays no part.
    pub(crate) fn draft(
        mut settings: Settings,
        routings: &Routings,
        nodes: &dyn NodeMechanisms,
    ) -> Result<Draft, Invalid> {
        let written = settings.clone();
        let mut warnings = Vec::new();
        let topology = Topology::new(&mut settings.topology, &mut warnings)?;
        let script = faults::script(&settings.fault, &topology, &mut warnings)?;
        let levels = Levels::new(&settings.broadcast.level, &topology)?;
        let states = faults::states(&script, &topology);
        let disjoint = Disjoint::new(&mut settings.repair, &topology, &mut warnings)?;
        let (path_lanes, path_links) =
            disjoint.as_ref().map_or((0, 0), |own| (own.lanes, own.longest));
        let (planner, common) =
            route(&mut settings, routings, topology, path_lanes, &mut warnings)?;
        let Survey { first, mut proof, cycle_from } = planner.survey(&states, &mut warnings)?;
        proof.longest_path = proof.longest_path.max(path_links + usize::from(path_links > 0));

        let (topology, style, failed) = (&planner.topology, planner.style, states[0].1.clone());
        let routers = topology.routers.iter().zip(first.routes.iter().cloned());
        let mut tables = Tables {
            common,
            routers: (routers.map(|(ports, routes)| RouterTable {
                ports: ports.clone(),
                routes,
                overlay: Overlay::default(),
                thread: 0,
                buffer: None,
            }))
            .collect(),
            adapters: topology.hosts.clone(),
            faults: script,
            avoided: if style.reroutes { failed.clone() } else { Links::new() },
            unreachable_pairs: first.proof.unreachable_pairs,
        };

        let whole = planner.routed(&Links::new())?.proof.longest_path;
        let usual = Usual::new(&settings.topology, &tables, whole);
        let is_grid = topology.grid.is_some();
        let is_spread = disjoint.is_some();
        let selection =
            steering::selection(&mut settings.routing, style, is_grid, is_spread, &mut warnings);
        rccc::set(&mut settings, &mut tables, (topology, &usual), &mut warnings)?;
        congestion::choose_rate_control(&mut settings, &mut tables, nodes, &usual, &mut warnings)?;
        packets(&settings, &proof, whole, &mut tables, &mut warnings)?;
        tables.common.fabric_mtu += repair::overhead(&settings.repair, disjoint.as_ref());
        threads(settings.threads, &mut tables)?;
        let flow_control = &mut settings.flow_control;
        let usual_buffers = if crate::switch_buffer::is_chosen(flow_control, &tables) {
            crate::switch_buffer::set(flow_control, &mut tables, &usual, &mut warnings)?
        } else {
            buffers::set_fabric_thresholds(flow_control, &mut tables, &usual, &mut warnings)?
        };
        buffers::set_header_buffers(flow_control.header_buffer, &mut tables)?;
        profiles::set(&mut tables, &usual, usual_buffers.limit());
        marking::set(&mut settings, &mut tables, (topology, &usual), &mut warnings)?;
        congestion::resolve_rate_control(
            &mut settings.rate_control,
            &mut tables,
            selection == Selection::Packet || is_spread,
            nodes,
        )?;
        let has_cycles = style.has_escapes || proof.cycle.is_some();
        congestion::set(&mut settings, &mut tables, has_cycles, &mut warnings)?;
        buffers::check_jitter(&settings, &tables)?;
        steering::set(
            &mut settings.routing,
            &mut tables,
            (style, selection),
            (&usual, usual_buffers.xoff),
            first.proof.longest_path.max(1),
            &mut warnings,
        )?;
        timers::set(&mut settings, &mut tables, &usual, &mut warnings)?;
        multi_process::set(&mut settings, &mut tables)?;
        let frame_time = usual.router_link.frame_time(tables.common.host_mtu);
        // The default for the delay that coding and repair may each add.
        let budget = frame_time * 16 + usual.router_link.delay * 8;
        let atlas = decoding::set(
            &mut settings.coding,
            &mut tables,
            [budget, frame_time],
            usual_buffers,
            &failed,
            &mut warnings,
        )?;
        let repair_budget =
            disjoint.as_ref().map_or(budget, |own| repair::parity_budget(&tables, own.widest));
        repair::set(&mut settings, &mut tables, repair_budget, proof.longest_path, &mut warnings)?;
        if let Some(disjoint) = &disjoint {
            repair::spread(&settings, &mut tables, disjoint, (topology, style.lanes), &failed);
        }
        reliable::set(&mut settings, &mut tables, &usual)?;
        buffers::set_headroom(settings.flow_control.headroom, &mut tables, &mut warnings);
        Ok(Draft {
            written,
            settings,
            tables,
            proof,
            cycle_from,
            warnings,
            levels,
            budget,
            states: states.into_iter().map(|state| state.1).collect(),
            planner: Arc::new(planner),
            atlas: Arc::new(atlas),
            disjoint: disjoint.map(Arc::new),
        })
    }

    /// Gives the tables a tree for a collective that routers are to combine. Returns the collective's group, or `None`
    /// if no tree joins its ranks even without faults.
    pub fn add_reduction(&mut self, reduction: Reduction) -> Option<Group> {
        let group = reduction.group(&self.tables)?;
        reduction.enrol(group, &mut self.tables);
        self.tables.common.has_groups = true;
        let routers = self.tables.routers.iter_mut();
        let mut all: Vec<_> =
            routers.map(|own| std::mem::take(&mut own.overlay.branches)).collect();
        reduction.add_branches(group, &self.tables, &self.states[0], &mut all);
        for (router, branches) in self.tables.routers.iter_mut().zip(all) {
            router.overlay.branches = branches;
        }
        self.reductions.push((reduction, group));
        Some(group)
    }

    /// Returns each router's disjoint paths and trees while the `failed` links are down, if the fabric has any.
    fn overlays(&self, failed: &Links) -> Vec<Overlay> {
        if self.disjoint.is_none() && self.reductions.is_empty() {
            return Vec::new();
        }
        let Planner { topology, style, .. } = &*self.planner;
        let mut paths =
            self.disjoint.iter().flat_map(|own| own.tables(topology, style.lanes, failed));
        let branches = reduction::branches(&self.reductions, &self.tables, failed).into_iter();
        branches
            .map(|branches| Overlay { paths: paths.next().unwrap_or_default(), branches })
            .collect()
    }

    /// Returns the table update with which the daemon responds to a `report` of failed and suspected links.
    pub fn update(&self, report: &Report) -> Result<Update, Invalid> {
        for (key, links) in [("down", &report.down), ("suspected", &report.suspected)]
            .into_iter()
            .chain(report.installed.iter().map(|links| ("installed", links)))
        {
            for [a, b] in links.iter().map(|link| link.ends()) {
                let ports = a.router().and_then(|router| self.tables.routers.get(router.index()));
                if ports.is_none_or(|table| table.ports.iter().all(|port| port.peer != b)) {
                    let cause = format!("there is no link between {a} and {b}");
                    return Err(Invalid::new(key, cause, "name two neighbours"));
                }
            }
        }
        let (mut update, routed) = self.planner.update(report)?;
        let failed = &report.down | &update.avoided;
        update.overlays = self.overlays(&failed);
        if self.tables.common.coding.is_some() {
            update.coding = self.atlas.tables(&self.tables, &routed.routes, &failed);
            update.failed_exits = decoding::exits_of(&self.tables, &failed);
        }
        Ok(update)
    }

    /// Audits the room that coding has reserved, in every state that the faults reach. Returns `None` if coding is off.
    /// An error means a bug in the planner, and says which condition does not hold.
    pub fn reservations(&self) -> Option<Result<Reservations, String>> {
        let of_state = |failed| {
            let routes = &self.planner.routed(failed).map_err(|error| error.cause)?.routes;
            let coding = self.atlas.tables(&self.tables, routes, failed);
            decoding::audit(&self.tables, (routes, failed), &coding)
        };
        let states = self.states.iter().filter(|_| self.tables.common.coding.is_some());
        states.map(of_state).reduce(|first, later| Ok(first?.include(later?)))
    }

    /// Returns whether faults lead to new routes.
    pub fn reroutes(&self) -> bool {
        self.planner.style.reroutes
    }

    /// Returns whether any link of the router of `host` works at the start.
    pub fn is_on_living_router(&self, host: HostId) -> bool {
        let router = self.tables.adapters[host.index()].peer;
        let ports = &self.tables.routers[router.position(0)].ports;
        ports.iter().any(|port| !self.states[0].contains(&[router, port.peer].into()))
    }

    /// Returns a host that loses one of several links during the run, if any does.
    pub fn host_that_loses_a_link(&self) -> Option<HostId> {
        let owners = self.planner.topology.owners();
        let adapters = self.adapters();
        (self.states.iter().flat_map(|failed| failed.difference(&self.states[0])))
            .filter_map(|link| Some(owners[link.ends()[1].host()?.index()]))
            .find(|owner| adapters[owner.index()].len() > 1)
    }

    /// Returns the adapters of each host. A host's first adapter has the host's number. A host with further links has
    /// one more adapter for each, which the tables number as hosts after the last real one.
    pub fn adapters(&self) -> Vec<Vec<HostId>> {
        let topology = &self.planner.topology;
        let mut all = vec![Vec::new(); topology.host_count()];
        for (adapter, host) in topology.owners().into_iter().enumerate() {
            all[host.index()].push(HostId::new(adapter));
        }
        all
    }

    /// Returns the relay of each link between two hosts, and those hosts. Such a link is built as two halves with a
    /// router between them, which is no part of the topology that the user has described.
    pub fn relays(&self) -> impl ExactSizeIterator<Item = (NodeId, [NodeId; 2])> {
        self.planner.topology.relays.0.iter().map(|(link, &relay)| (relay, link.ends()))
    }

    /// Returns the node called `name`. An error blames the setting `key`.
    pub fn find_node(&self, key: &str, name: &str) -> Result<NodeId, Invalid> {
        self.planner.topology.find_node(key, name)
    }

    /// Returns the link between the nodes with these `names`. An error blames the setting `key`.
    pub fn find_link(&self, key: &str, names: [&str; 2]) -> Result<LinkId, Invalid> {
        self.planner.topology.find_link(key, names)
    }

    /// Returns up to `most` of the paths from one node to another, as they are at the start.
    pub fn paths(&self, from: NodeId, to: NodeId, most: usize) -> Paths {
        paths::between(&self.tables, &self.states[0], [from, to], most)
    }

    /// Returns the predicted delay of each of the `demands` when all are offered together.
    pub fn predict(&self, demands: &[Demand]) -> Vec<Prediction> {
        bound::predict(&self.tables, &self.states[0], demands)
    }

    /// Returns a cycle of the channel dependency graph, if the fabric can deadlock. A fabric that drops
    /// instead of pausing cannot.
    pub fn deadlock(&self) -> Option<&[Channel]> {
        self.proof.cycle.as_deref().filter(|_| !self.tables.common.lossless.is_empty())
    }

    /// Returns how long a router's process may stall, or `None` unless the fabric is multi-process and
    /// some class is lossless.
    pub fn safe_stall(&self) -> Option<Stall> {
        multi_process::stall(&self.tables)
    }

    /// Returns the machine of each router, if the routers are spread evenly over `machines` machines
    /// with few links between machines.
    pub fn placement(&self, machines: usize) -> Vec<usize> {
        let mut routers = self.tables.routers.clone();
        partition::assign_threads(&mut routers, machines.min(self.tables.routers.len()));
        routers.iter().map(|router| router.thread).collect()
    }

    /// Returns the number of links, including the hosts' links.
    pub fn link_count(&self) -> usize {
        self.tables.nodes().map(|(_, ports)| ports.len()).sum::<usize>() / 2
    }

    /// Returns the most bytes of frames that all routers together can hold.
    pub fn router_memory(&self) -> Bytes {
        buffers::total(&self.tables)
    }

    /// Returns the partner of each host under the `pattern` of the traffic called `name`, or `None` if each host sends
    /// to all the others. The error says what topology the pattern needs.
    pub fn partners(
        &self,
        pattern: Pattern,
        name: &str,
    ) -> Result<Option<Vec<HostId>>, &'static str> {
        let mut rng = Rng::new(self.settings.seed, name, u64::MAX);
        let topology @ Topology { grid, hosts_per_pod, .. } = &self.planner.topology;
        pattern.partners(topology.host_count(), grid.as_ref(), *hosts_per_pod, &mut rng)
    }
}

/// Resolves the routing algorithm, and the lanes that follow from it. Each class has `path_lanes` more for parity.
fn route(
    settings: &mut Settings,
    routings: &Routings,
    topology: Topology,
    path_lanes: usize,
    warnings: &mut Vec<String>,
) -> Result<(Planner, Common), Invalid> {
    let recovery = settings.coding.drain != Drain::Off;
    let Routing { algorithm, reroute, .. } = &mut settings.routing;
    if algorithm == "auto" {
        let classes = settings.flow_control.classes.as_ref().map_or(1, Vec::len).max(1);
        let lanes = ((Lane::COUNT - usize::from(recovery)) / classes).saturating_sub(path_lanes);

        let [fitting, best] =
            [lanes, Lane::COUNT].map(|lanes| routing::automatic(&topology, lanes));
        if fitting != best {
            let takers =
                if path_lanes > 0 { "parity's paths".into() } else { format!("{classes} classes") };
            warnings.push(format!(
                "{takers} leave too few priorities for `{best}`, so `auto` is `{fitting}`"
            ));
        }
        *algorithm = fitting.into();
        reroute.get_or_insert(true);
    }
    let mut planner = Planner::new(topology, routings, &mut settings.routing)?;
    let per_class = planner.style.lanes + path_lanes;
    if path_lanes > 0 && per_class + usize::from(recovery) > Lane::COUNT {
        let cause = format!(
            "these paths need {path_lanes} priorities to stay free of deadlock, and 802.1Q has too few left"
        );
        return Err(Invalid::new(
            "repair.paths",
            cause,
            "give fewer paths, or a `routing.algorithm` with fewer lanes",
        ));
    }
    let mut common = lanes(&mut settings.flow_control, per_class, recovery)?;
    planner.pauses = !common.lossless.is_empty();

    common.live = settings.live;
    Ok((planner, common))
}

/// Assigns 802.1Q priorities to the classes, and returns a `Common` in which lanes and flow control are set.
pub(crate) fn lanes(
    flow_control: &mut FlowControl,
    per_class: usize,
    recovery: bool,
) -> Result<Common, Invalid> {
    const CLASSES: &str = "flow_control.classes";

    let classes = flow_control.classes.get_or_insert(vec![0]);
    let distinct = classes.iter().enumerate().all(|(i, class)| !classes[..i].contains(class));
    if classes.is_empty() || !distinct || classes.iter().any(|&c| usize::from(c) >= Lane::COUNT) {
        let cause = "classes are distinct numbers from 0 to 7, and there must be one";
        return Err(Invalid::new(CLASSES, cause, "write, for example, `classes = [0, 3]`"));
    }
    let lanes = LanePlan::new(classes, per_class, recovery).ok_or_else(|| {
        let cause = format!(
            "{} classes with {per_class} routing lane(s) each{} need {} priorities, and 802.1Q has 8",
            classes.len(),
            if recovery { ", and the recovery lane," } else { "" },
            classes.len() * per_class + usize::from(recovery),
        );
        let most = (Lane::COUNT - usize::from(recovery)) / per_class;
        Invalid::new(CLASSES, cause, format!("use no more classes than {most}, here and in the traffic"))
    })?;

    let lossless = flow_control.lossless.get_or_insert_with(|| classes.clone());
    if let Some(stray) = lossless.iter().find(|class| !classes.contains(class)) {
        let cause = format!("class {stray} is not among the classes, {classes:?}");
        return Err(Invalid::new("flow_control.lossless", cause, format!("add it to `{CLASSES}`")));
    }
    if !flow_control.kind.can_be_lossless() {
        lossless.clear();
    }
    let lossless = lossless.iter().flat_map(|&class| lanes.of_class(class)).collect();
    // The later stages of planning fill in the rest.
    let pause_encoding = flow_control.pause_encoding;
    Ok(Common {
        lanes,
        flow_control: flow_control.kind,
        lossless,
        pause_encoding,
        ..Common::default()
    })
}

fn threads(threads: usize, tables: &mut Tables) -> Result<(), Invalid> {
    let routers = tables.routers.len();
    if threads > routers {
        let cause = format!("{threads} threads cannot share {routers} routers");
        return Err(Invalid::new("engine.threads", cause, format!("give at most {routers}")));
    }
    partition::assign_threads(&mut tables.routers, threads);
    Ok(())
}

/// Sets what hosts may send, and how much a packet can grow in the fabric. `whole` is the number of routers on the
/// longest path without faults.
fn packets(
    settings: &Settings,
    proof: &Proof,
    whole: usize,
    tables: &mut Tables,
    warnings: &mut Vec<String>,
) -> Result<(), Invalid> {
    let reroutes = settings.routing.reroute == Some(true);
    let (mtu, buffer, longest) =
        (settings.topology.mtu, settings.adapter.buffer, proof.longest_path);
    if !MTUS.contains(&mtu.get()) {
        let remedy = format!("give {} to {} bytes", MTUS.start(), MTUS.end());
        return Err(Invalid::new("topology.mtu", format!("{mtu} is not a usable MTU"), remedy));
    }
    if buffer < mtu {
        let cause = format!("{buffer} cannot hold one packet");
        return Err(Invalid::new("adapter.buffer", cause, format!("give at least the MTU, {mtu}")));
    }
    if settings.adapter.offload && buffer < LONGEST_OFFLOADED {
        let cause = format!("{buffer} cannot hold what a host with `offload` sends at once");
        let remedy = format!("give at least {LONGEST_OFFLOADED}");
        return Err(Invalid::new("adapter.buffer", cause, remedy));
    }
    if longest >= u8::MAX.into() {
        let cause = format!("the longest path passes {longest} routers, more than any TTL allows");
        return Err(Invalid::new("topology", cause, "choose a shape with a smaller diameter"));
    }
    if settings.telemetry.udp_port == 0 {
        return Err(Invalid::new("telemetry.udp_port", "port 0 is reserved", "give 1 to 65535"));
    }
    if proof.unreachable_pairs > 0 {
        let why = match (settings.fault.is_empty(), reroutes) {
            (true, _) => String::new(),
            (_, true) => " once the faults have partitioned the fabric".into(),
            _ => format!(
                " after the faults, around which `{}` does not route without `routing.reroute = true`",
                settings.routing.algorithm
            ),
        };
        let pairs = proof.unreachable_pairs;
        warnings.push(format!("{pairs} ordered pairs of hosts have no route{why}"));
    }

    let common = &mut tables.common;
    common.host_count = tables.adapters.len();
    common.host_mtu = mtu.get() as usize;
    let foreseen = longest * if reroutes { DETOUR_FACTOR } else { 1 };
    common.host_ttl = if foreseen < USUAL_TTL.into() { USUAL_TTL } else { u8::MAX };
    (common.adapter_buffer, common.offload) = (buffer, settings.adapter.offload);
    common.fabric_mtu = common.host_mtu;
    let has_meters = common.rate_control.as_ref().is_some_and(|table| table.signal == Signal::Int);
    let mut int =
        Int { udp_port: settings.telemetry.udp_port, has_meters, is_compact: false, max_hops: 0 };
    if has_meters && !settings.telemetry.int {
        // The number of slots does not depend on faults. A packet on a longer detour reports its first links.
        let slots = whole.clamp(int::compact::USUAL_SLOTS, wire::rate::MAX_LINKS);
        if slots < longest {
            warnings.push(format!(
                "HPCC hears of the first {slots} routers of a path; the longest has {longest}"
            ));
        }
        let int = common.int.insert(Int { is_compact: true, max_hops: slots as u8, ..int });
        common.fabric_mtu += int.source_len();
    } else if settings.telemetry.int {
        // Room for detours keeps the frame size, and all that follows from it, the same with faults and without.
        let foreseen = longest.max(whole * if reroutes { INT_DETOUR_FACTOR } else { 1 });
        let hops = foreseen.clamp(1, int::MAX_STACK / int.hop_len());
        if hops < longest {
            warnings.push(format!(
                "INT holds the first {hops} routers of a path; the longest has {longest}"
            ));
        }
        int.max_hops = hops as u8;
        common.int = Some(int);
        common.detour_room = hops.saturating_sub(whole) * int.hop_len();
        common.fabric_mtu += int::SOURCE_LEN + hops * int.hop_len();
    }
    if common.rate_control.is_some() {
        common.fabric_mtu += wire::rate::LEN;
    }
    if settings.routing.in_order == Some(true) {
        common.fabric_mtu += wire::order::LEN;
    }

    Ok(())
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::settings::FlowControlKind;

    use super::*;
    use crate::testing::settings;

    fn torus(change: impl FnOnce(&mut Settings)) -> Result<Plan, Invalid> {
        let mut settings = settings("kind='torus', dims=[5,5]");
        change(&mut settings);
        crate::testing::plan_of(settings)
    }

    #[test]
    fn the_mtu_has_room_for_the_longest_path_and_for_coding() {
        let mtu = |int, drain| {
            let plan = torus(|s| (s.telemetry.int, s.coding.drain) = (int, drain));
            plan.unwrap().tables.common.fabric_mtu
        };
        assert_eq!(mtu(false, Drain::Off), 1500);
        // The longest path has five routers, and a detour around a fault may have twice as many.
        assert_eq!(mtu(true, Drain::Xor), 1500 + 24 + 10 * 16 + 57);
    }

    #[test]
    fn resolved_settings_give_the_same_tables() {
        let plan = torus(|s| (s.telemetry.int, s.coding.drain) = (true, Drain::Xor)).unwrap();
        assert_eq!(plan.tables.verify(), Ok(()));
        assert_eq!(
            crate::testing::plan_of(plan.settings.into_input()).unwrap().tables,
            plan.tables
        );
    }

    #[test]
    fn so_do_those_whose_defaults_differ_from_link_to_link() {
        for algorithm in ["dcqcn", "hpcc"] {
            let plan = torus(|s| {
                s.routing.algorithm = "adaptive".into();
                s.rate_control.algorithm = algorithm.into();
                s.flow_control.kind = FlowControlKind::FPfc;
                s.topology.link = vec![xorfabric_proto::settings::Link {
                    ends: vec!["r0".into(), "r1".into()],
                    delay: Some(Time::millis(50)),
                    ..Default::default()
                }];
            });
            let plan = plan.unwrap();
            assert_eq!(plan.settings.reliable.timeout, None);
            assert_eq!(plan.tables.verify(), Ok(()));
            assert_eq!(
                crate::testing::plan_of(plan.settings.into_input()).unwrap().tables,
                plan.tables
            );
        }
    }

    #[test]
    fn only_a_fabric_that_pauses_can_deadlock() {
        let deadlocks = |kind| {
            let plan =
                torus(|s| (s.routing.algorithm, s.flow_control.kind) = ("shortest".into(), kind));
            plan.unwrap().deadlock().is_some()
        };
        assert!(deadlocks(FlowControlKind::Pfc) && !deadlocks(FlowControlKind::None));
    }

    #[test]
    fn a_report_of_a_link_that_is_not_there_is_refused() {
        let plan = torus(|_| {}).unwrap();
        let update = |peer: &str| {
            let link = LinkId::from(["r1", peer].map(|name| name.parse().unwrap()));
            plan.update(&Report { down: [link].into(), ..Default::default() }).is_ok()
        };
        assert_eq!(["r2", "h1", "r3", "r99"].map(update), [true, true, false, false]);
    }

    #[test]
    fn mistakes_name_their_key() {
        let key = |change: fn(&mut Settings)| torus(change).unwrap_err().key;
        assert_eq!(
            key(|s| {
                s.routing.algorithm = "dor".into();
                s.flow_control.classes = Some(vec![0, 1, 2, 3, 4]);
            }),
            "flow_control.classes"
        );
        assert_eq!(key(|s| s.flow_control.classes = Some(vec![1, 1])), "flow_control.classes");
        assert_eq!(key(|s| s.flow_control.lossless = Some(vec![1])), "flow_control.lossless");
        assert_eq!(key(|s| s.flow_control.xon = Some(Bytes::new(1 << 20))), "flow_control.xon");
        assert_eq!(key(|s| s.flow_control.buffer = Some(Bytes::new(64))), "flow_control.buffer");
        assert_eq!(key(|s| s.topology.mtu = Bytes::new(65_000)), "topology.mtu");
        assert_eq!(key(|s| s.topology.dims = Some(vec![600])), "topology");
        assert_eq!(key(|s| s.coding.group = Some(33)), "coding.group");
        assert_eq!(key(|s| s.routing.algorithm = "odor".into()), "routing.algorithm");
    }
}
