//! The shards of one simulation, which run side by side and conservatively.
//!
//! Time passes in windows. A window starts at the earliest event of any shard, and is as long as the least delay of the
//! links between shards. So no frame that is sent in a window arrives in it, and shards swap their mail only between
//! windows. The caller's thread runs the first shard. That one can stop within a window, for a workload's turn.

use std::io;
use std::time::{Duration, Instant};

use xorfabric_dataplane::{
    Bounds, DropReason, Label, Mail, Mechanisms, Receive, Request, Response, Shard, Shards,
};
use xorfabric_proto::table::Tables;
use xorfabric_proto::{HostId, NodeId, Time};

use crate::placement::place;
use crate::worker::{Partition, Worker};

/// With fewer turns than this in a window, other threads would cost more than they save.
const FEWEST_SHARED_TURNS: usize = 16;
/// While nodes may interrupt, they are asked again after this many steps.
const STEPS_PER_LOOK: usize = 4096;

/// How well the work of a simulation was shared among its threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    /// The time for which threads ran side by side. The rest of the run was serial.
    pub shared: Duration,
    /// The CPU time of the busiest thread of each such window, which is what they would take with a core for each.
    pub critical: Duration,
}

/// The shards of a simulation.
pub struct Partitions {
    first: Partition,
    /// The other shards. It is empty while their workers have them.
    #[expect(clippy::vec_box, reason = "each is sent to its worker for every window")]
    others: Vec<Box<Partition>>,
    workers: Vec<Worker>,
    /// The nodes of each shard, in order.
    nodes: Vec<Vec<NodeId>>,
    /// The hosts of each shard by its I/O ports, and the shard and the I/O port of each host.
    hosts: Vec<Vec<usize>>,
    io_ports: Vec<(usize, usize)>,
    /// Whether workloads react to flows. Their adapters are then all in the first shard, and never run ahead.
    has_workloads: bool,
    /// The window that is under way. Its `stop` is its end.
    window: Option<Bounds>,
    /// When the workers started on that window, if they did.
    shared_since: Option<Instant>,
    sharing: Sharing,
    /// All shards have handed in their notes up to this time.
    noted_until: Time,
    /// The steps that are left until nodes are asked whether they may interrupt, or `None` if they may not.
    watchful_steps: Option<usize>,
}

impl Partitions {
    pub(crate) fn new(
        tables: &Tables,
        mechanisms: &Mechanisms,
        label: Label,
        threads: usize,
        has_workloads: bool,
    ) -> io::Result<Self> {
        let nodes = place(tables, threads, has_workloads);
        let build = |own| {
            let shard = Shard::simulated(tables, mechanisms, label, &nodes, own)?;
            let mail = nodes.iter().map(|_| Mail::default()).collect();
            io::Result::Ok(Partition { shard, mail, turns: 0, cpu_time: Duration::ZERO })
        };
        let hosts_of = |own: &Vec<NodeId>| {
            own.iter().filter_map(|node| node.host()).map(HostId::index).collect()
        };
        let hosts: Vec<Vec<_>> = nodes.iter().map(hosts_of).collect();
        let mut io_ports = vec![(0, 0); tables.adapters.len()];
        for (shard, own) in hosts.iter().enumerate() {
            own.iter().enumerate().for_each(|(io_port, &host)| io_ports[host] = (shard, io_port));
        }
        Ok(Self {
            first: build(0)?,
            others: (1..nodes.len())
                .map(|own| build(own).map(Box::new))
                .collect::<Result<_, _>>()?,
            workers: (1..nodes.len()).map(|_| Worker::new()).collect::<Result<_, _>>()?,
            nodes,
            hosts,
            io_ports,
            has_workloads,
            window: None,
            shared_since: None,
            sharing: Sharing::default(),
            noted_until: Time::ZERO,
            watchful_steps: Some(0),
        })
    }

    /// Returns the partitions that are not with their workers.
    fn present(&self) -> impl Iterator<Item = &Partition> {
        std::iter::once(&self.first).chain(self.others.iter().map(|own| &**own))
    }

    fn present_mut(&mut self) -> impl Iterator<Item = &mut Partition> {
        std::iter::once(&mut self.first).chain(self.others.iter_mut().map(|own| &mut **own))
    }

    fn get(&mut self, shard: usize) -> &mut Partition {
        if shard == 0 { &mut self.first } else { &mut self.others[shard - 1] }
    }

    /// Returns the first shard, which has all nodes unless there are several threads.
    pub fn first(&mut self) -> &mut Shard {
        &mut self.first.shard
    }

    pub(crate) fn host_backlog(&self, host: HostId, to: Option<NodeId>, class: u8) -> (u64, u64) {
        self.first.shard.host_backlog(host, to, class)
    }

    /// Returns the shard of `host`, and the host's I/O port there.
    #[inline]
    pub(crate) fn io_port(&mut self, host: HostId) -> (&mut Shard, usize) {
        let (shard, io_port) = self.io_ports[host.index()];
        (&mut self.get(shard).shard, io_port)
    }

    /// Returns how well the work has been shared so far.
    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    pub(crate) fn omit_payloads(&mut self) {
        self.present_mut().for_each(|own| own.shard.omit_payloads());
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        self.first.shard.now()
    }

    /// Returns a time no later than the next event.
    pub(crate) fn next_event(&self) -> Time {
        let end = self.window.map_or(Time::NEVER, |window| window.stop);
        self.present().map(Partition::next_event).fold(end, Time::min)
    }

    /// Returns a time before which the fabric is sure not to be empty.
    pub(crate) fn busy_until(&self) -> Time {
        let end = self.window.map_or(Time::ZERO, |window| window.stop);
        self.present().map(|own| own.shard.last_packet_arrival()).fold(end, Time::max)
    }

    pub(crate) fn is_empty(&mut self) -> bool {
        self.busy_until() <= self.now()
            && self.present_mut().all(|own| {
                own.take_mail();
                own.shard.is_empty()
            })
    }

    pub(crate) fn has_link_change(&self) -> bool {
        self.present().any(|own| own.shard.has_link_change())
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.present().any(|own| own.shard.counters().drops[DropReason::Pool] > 0)
    }

    /// Returns whether nodes must not run ahead, because one may call on the fault manager.
    fn may_interrupt(&mut self) -> bool {
        self.watchful_steps = match self.watchful_steps {
            Some(0) => (self.present_mut())
                .any(|own| {
                    own.take_mail();
                    own.shard.may_interrupt()
                })
                .then_some(STEPS_PER_LOOK),
            steps => steps.map(|steps| steps - 1),
        };
        self.watchful_steps.is_some()
    }

    /// Runs towards `stop`, which must be finite, but at most to the end of a window or of the instant of a link-state
    /// change or a flow event. Nodes may run ahead up to `lead`. Returns whether flow events were published.
    pub(crate) fn step(&mut self, stop: Time, lead: Time, receive: Receive) -> bool {
        let stop = stop.max(self.now());
        let window = match self.window {
            Some(window) => window,
            None => self.open(stop, lead),
        };
        let hosts = &self.hosts[0];
        let mut receive_first =
            |at, io_port: usize, frame: &[u8]| receive(at, hosts[io_port], frame);
        let run = if self.shared_since.is_some() { Partition::run_timed } else { Partition::run };
        run(
            &mut self.first,
            Bounds { stop: stop.min(window.stop), ..window },
            Some(&mut receive_first),
        );
        if self.now() >= window.stop || self.workers.is_empty() {
            self.close(receive);
        }
        self.first.shard.publish(self.noted_until);
        self.first.shard.publish_flow_events()
    }

    /// Starts a window in which the caller wants to run until `stop`. The other shards run through all of it.
    fn open(&mut self, stop: Time, lead: Time) -> Bounds {
        let lead = if self.may_interrupt() { Time::ZERO } else { lead };
        // The caller may start flows whenever the first shard stops.
        let start =
            self.next_event().min(stop).min(self.first.shard.interrupt_at().max(self.now()));
        let delay = self.present().map(|own| own.shard.mail_delay()).fold(Time::NEVER, Time::min);
        let mail = start + delay;
        let end = if self.workers.is_empty() {
            stop
        } else if self.has_workloads {
            mail.min(lead).max(start)
        } else {
            mail.min(lead).min(stop).max(start)
        };
        let adapters = if self.has_workloads { Time::ZERO } else { lead.min(end) };
        let window = Bounds { stop: end, routers: lead, adapters, mail };
        let turns: usize = self.present_mut().map(|own| std::mem::take(&mut own.turns)).sum();
        if turns >= FEWEST_SHARED_TURNS && end > start && !self.workers.is_empty() {
            self.shared_since = Some(Instant::now());
            let others = self.workers.iter().zip(self.others.drain(..));
            others.for_each(|(worker, own)| worker.start(own, window));
        } else {
            self.others.iter_mut().for_each(|own| own.run(window, None));
        }
        self.window = Some(window);
        window
    }

    /// Waits until the workers have given their shards back.
    fn recall(&mut self) {
        if self.others.is_empty() {
            self.others.extend(self.workers.iter_mut().map(Worker::finish));
        }
    }

    fn close(&mut self, receive: Receive) {
        self.recall();
        if let Some(since) = self.shared_since.take() {
            let times = self.present_mut().map(|own| std::mem::take(&mut own.cpu_time));
            let busiest = times.max().unwrap_or_default();
            self.sharing.critical += busiest;
            self.sharing.shared += since.elapsed();
        }
        for (own, hosts) in self.others.iter_mut().zip(&self.hosts[1..]) {
            own.shard.hand_to_hosts(&mut |at, io_port, frame| receive(at, hosts[io_port], frame));
        }
        self.swap_mail();
        self.window = None;
        self.noted_until = self.now();
    }

    /// Gives each shard the mail that others have sent it, and the first shard all notes.
    fn swap_mail(&mut self) {
        for from in 0..self.nodes.len() {
            for to in 0..self.nodes.len() {
                if self.get(from).shard.outboxes()[to].earliest() != Time::NEVER {
                    if self.get(to).mail[from].earliest() != Time::NEVER {
                        self.get(to).take_mail();
                    }
                    let empty = std::mem::take(&mut self.get(to).mail[from]);
                    let full = std::mem::replace(&mut self.get(from).shard.outboxes()[to], empty);
                    self.get(to).mail[from] = full;
                }
            }
        }
        self.others.iter_mut().for_each(|own| self.first.shard.adopt_notes(&mut own.shard));
    }
}

impl Shards for Partitions {
    fn count(&self) -> usize {
        self.nodes.len()
    }

    fn shard_of(&self, node: NodeId) -> usize {
        self.nodes.iter().position(|own| own.binary_search(&node).is_ok()).unwrap_or(0)
    }

    fn ask(&mut self, request: &mut dyn FnMut(usize) -> Option<Request>) -> Vec<(usize, Response)> {
        let mut responses = Vec::new();
        for shard in 0..self.count() {
            let Some(request) = request(shard) else { continue };
            if shard > 0 {
                self.recall();
            }
            if matches!(request, Request::Apply(_)) {
                self.watchful_steps = Some(0);
            }
            let own = self.get(shard);
            own.take_mail();
            responses.push((shard, own.shard.serve(request)));
        }
        if self.window.is_none() {
            self.swap_mail();
        }
        responses
    }

    fn clock_at(&self, _: Time) -> Option<Time> {
        None
    }

    fn handover(&self) -> Time {
        Time::ZERO
    }
}
