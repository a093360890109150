//! A whole fabric, live.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Instant;

use xorfabric_proto::faults::{Condition, LinkId, Target};
use xorfabric_proto::table::{ENGINE_STEP, PortTable, THREAD_LEAD, Tables};
use xorfabric_proto::{HostId, NodeId, PortId, RouterId, Time};

use super::clock::Clock;
use super::exit::{Exit, Far};
use super::pin_to_current_core;
use super::poller::Poller;
use super::stewardship::{Stewardship, Wake};
use super::team::{Crossing, Teammate};
use super::threads::Threads;
use super::timing::{Stall, Timing, TimingSamples};
use crate::engine::crew::Hands;
use crate::engine::flows::flow_count;
use crate::engine::network::Network;
use crate::engine::steward::{Daemon, Steward};
use crate::engine::whole::Whole;
use crate::engine::{Capture, Census, Feed, FlowReport, History, Label, Meters, Snapshot, outlets};
use crate::node::{FlowOrder, Note, Pick};
use crate::port::Socket;

/// What a live engine is started with, besides its tables.
#[non_exhaustive]
pub struct LiveOptions {
    /// For each host in order, a socket on the router's end of its link.
    pub host_sockets: Vec<Socket>,
    /// Sockets for both ends of links between routers. Links without any are joined in memory,
    /// so those between threads need them.
    pub router_sockets: Vec<(RouterId, PortId, Socket)>,
    /// Sorts packets for the [`Census`].
    pub label: Label,
    /// How many labels there are.
    pub labels: usize,
    /// The core of each thread in turn. With none, the scheduler decides.
    pub cores: Vec<usize>,
    /// Answers faults with new tables. Without one, the first tables stay.
    pub daemon: Option<Daemon>,
}

impl Default for LiveOptions {
    fn default() -> Self {
        let (host_sockets, router_sockets, cores) = Default::default();
        Self { host_sockets, router_sockets, label: |_| None, labels: 0, cores, daemon: None }
    }
}

/// A running engine. Dropping it stops its threads and closes its sockets.
pub struct Live {
    staff: Stewardship,
    post: Post,
}

/// The steward, and the engine that it may stop.
#[derive(Clone)]
struct Post {
    threads: Arc<Threads>,
    steward: Arc<Mutex<Steward>>,
}

impl Post {
    /// Does `work` while all threads of the engine stand still.
    fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Steward, &mut [Poller]) -> R + Send + 'static,
    ) -> io::Result<R> {
        let steward = self.steward.clone();
        self.threads
            .call(move |all| work(&mut steward.lock().unwrap_or_else(PoisonError::into_inner), all))
    }
}

/// One thread's sockets.
#[derive(Default)]
struct Share {
    exits: Vec<Exit>,
    /// The ports of those that are not the hosts'.
    router_ports: Vec<(NodeId, PortId)>,
}

/// Gives each thread its sockets: the hosts', then those to other threads, then the rest.
fn share_out(
    tables: &Tables,
    hosts: Vec<Socket>,
    routers: Vec<(RouterId, PortId, Socket)>,
) -> Option<Vec<Share>> {
    let mut shares: Vec<_> = (0..tables.thread_count()).map(|_| Share::default()).collect();
    (hosts.len() == tables.adapters.len()).then_some(())?;
    for (host, socket) in hosts.into_iter().enumerate() {
        let thread = tables.thread_of(HostId::new(host).into());
        shares[thread].exits.push(Exit::new(socket, Far::Outside));
    }

    let with_far_end = |(router, port, socket): (RouterId, PortId, _)| {
        let table = tables.routers.get(router.index())?.ports.get(port.index())?;
        let is_inner = tables.thread_of(router.into()) == tables.thread_of(table.peer);
        Some((is_inner, (router.into(), port), (table.peer, table.peer_port), socket))
    };
    let mut ends = routers.into_iter().map(with_far_end).collect::<Option<Vec<_>>>()?;
    ends.sort_by_key(|end| end.0);
    let mut numbers = HashMap::<(NodeId, _), _>::new();
    for &(_, near, ..) in &ends {
        let share = &mut shares[tables.thread_of(near.0)];
        numbers.insert(near, share.exits.len() + share.router_ports.len());
        share.router_ports.push(near);
    }
    let mut crossings = HashMap::new();
    for (is_inner, near, far, socket) in ends {
        let far = match (*numbers.get(&far)?, crossings.remove(&near)) {
            (number, _) if is_inner => Far::Here(number),
            (_, Some(crossing)) => Far::Thread(crossing),
            (_, None) => {
                let [ours, theirs] = Crossing::pair();
                crossings.insert(far, theirs);
                Far::Thread(ours)
            }
        };
        shares[tables.thread_of(near.0)].exits.push(Exit::new(socket, far));
    }
    Some(shares)
}

impl Live {
    /// Starts forwarding by these verified tables.
    pub fn start(tables: &Tables, options: LiveOptions) -> io::Result<Self> {
        let LiveOptions { host_sockets, router_sockets, label, labels, cores, daemon } = options;
        let (bell, wakes) = mpsc::channel();
        let shares = share_out(tables, host_sockets, router_sockets)
            .ok_or_else(|| io::Error::other("the sockets do not match the links in the tables"))?;
        let (count, clock, mut threads) = (shares.len(), Clock::start(), Threads::default());
        for (thread, (share, member)) in shares.into_iter().zip(Teammate::all(count)).enumerate() {
            let network = Network::new(tables, Some(thread), &share.router_ports, label, labels)?;
            let core = cores.iter().copied().cycle().nth(thread);
            threads.add(core.as_slice(), |doorbell| {
                let member = Some(member).filter(|_| count > 1);
                let poller = Poller::new(network, share.exits, clock.clone(), member, doorbell)?;
                Ok(poller.reporting_to(bell.clone()))
            })?;
        }
        // The steward's clock is that of the thread that is furthest on.
        let steward = Steward::new(tables, (ENGINE_STEP + THREAD_LEAD) * 2);
        let post = Post { threads: Arc::new(threads), steward: Arc::new(Mutex::new(steward)) };
        let own = post.clone();
        let visit = move |wake: Wake| {
            own.call(|steward, all| {
                all.iter_mut().for_each(Poller::listen_again);
                wake.step(steward, &mut crew(all))
            })
        };
        Ok(Self { staff: Stewardship::start(visit, daemon, (bell, wakes))?, post })
    }

    fn change(
        &self,
        work: impl FnOnce(&mut Steward, &mut [Poller]) + Send + 'static,
    ) -> io::Result<()> {
        self.post.call(work).and_then(|()| self.staff.ring())
    }

    fn threads(&self) -> &Threads {
        &self.post.threads
    }

    /// Plays the faults of the tables, with their time zero at `start`.
    pub fn play_faults(&self, start: Instant) -> io::Result<()> {
        self.change(move |steward, all| steward.start_script(all[0].fabric_time(start)))
    }

    /// Sets the condition of a link or router now, as a fault would.
    pub fn set_condition(&self, target: Target, condition: Condition) -> io::Result<()> {
        self.change(move |steward, all| steward.apply(&mut crew(all), target, condition, false))
    }

    /// Tells the ends of `link` that its interfaces have lost their carrier, or have it back.
    pub fn set_carrier(&self, link: LinkId, has_carrier: bool) -> io::Result<()> {
        self.change(move |steward, all| {
            let ends = Vec::from_iter(steward.ends(link));
            let tell = |all: &mut [Poller], news: fn(&mut Poller, (NodeId, PortId))| {
                ends.iter().for_each(|&end| all.iter_mut().for_each(|one| news(one, end)));
            };
            if has_carrier {
                tell(all, Poller::flush_stale);
                tell(all, Poller::regain_carrier);
            }
            steward.set_carrier(&mut crew(all), link, has_carrier);
            if !has_carrier {
                tell(all, Poller::lose_carrier);
            }
        })
    }

    /// Gives `link` another rate, delay, jitter or loss, by new `tables` for its ends in their order.
    pub fn retune(&self, link: LinkId, tables: [PortTable; 2]) -> io::Result<()> {
        self.change(move |steward, all| steward.retune(&mut crew(all), link, &tables))
    }

    /// Keeps the first thread on the core that the scheduler has found for it, and gives its number.
    pub fn pin(&self) -> io::Result<usize> {
        self.threads().call_one(0, |_| pin_to_current_core())?
    }

    /// Announces traffic at `start`. Distributions cover `window`, counted from then, and lateness is
    /// recorded from the window's start on.
    pub fn watch(&self, start: Instant, window: Range<Time>) -> io::Result<()> {
        self.threads().call(move |all| all.iter_mut().for_each(|one| one.watch(start, &window)))
    }

    /// Lets the adapters send these flows, which must fit the tables. Call it once, after [`Self::watch`].
    pub fn post(&self, orders: Vec<FlowOrder>) -> io::Result<()> {
        let flows = flow_count(&orders);
        self.threads().call(move |all| networks(all).for_each(|one| one.post(&orders, flows)))
    }

    /// Whether the fabric holds no frame, and none waits in a socket.
    pub fn is_empty(&self) -> io::Result<bool> {
        self.threads().call(|all| {
            // The second round reads what the last thread has sent to the first.
            (0..2).for_each(|_| all.iter_mut().for_each(Poller::turn));
            all.iter().all(Poller::is_empty)
        })
    }

    /// The counters as they are now.
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        self.post.call(|steward, all| snapshot(steward, all))
    }

    /// Starts copying the frames that cross the link at a node's port, in both directions.
    pub fn capture(&self, node: NodeId, port: PortId) -> io::Result<Capture> {
        let capture = self.threads().call(move |all| {
            let peer = with_whole(all, |whole| Some(whole.port((node, port))?.peer))?;
            let epoch = all[0].epoch();
            Some(Capture::start(networks(all), [(node, port), peer], epoch))
        })?;
        capture.ok_or_else(|| io::Error::other(format!("{node} has no {port}")))
    }

    /// The counters that are cheap to read.
    pub fn meters(&self) -> io::Result<Meters> {
        self.threads().call(|all| {
            let mut meters = with_whole(all, Meters::of);
            all.iter_mut().for_each(|poller| poller.add_kernel_drops(&mut meters.counters.drops));
            meters
        })
    }

    /// Takes notes on the packets that `pick` chooses. That ends any earlier feed of them.
    pub fn follow(&self, pick: Pick) -> io::Result<Feed<Note>> {
        self.threads().call(move |all| outlets::follow(networks(all), &pick, true))
    }

    /// Lets each INT sink make a telemetry report of one in `every` so many packets.
    pub fn report(&self, every: u32) -> io::Result<Feed<Vec<u8>>> {
        self.threads().call(move |all| outlets::report(networks(all), every, true))
    }

    /// Records so many intervals from the start of the traffic. Call it after [`Self::watch`].
    pub fn keep_history(&self, interval: Time, count: usize) -> io::Result<()> {
        self.threads()
            .call(move |all| networks(all).for_each(|one| one.keep_history(interval, count)))
    }

    /// Those that are over.
    pub fn take_history(&self) -> io::Result<History> {
        self.threads().call(|all| History::take(networks(all)))
    }

    /// Removes and returns the stalls of all threads since the start that [`Self::watch`] announced.
    pub fn take_stalls(&self) -> io::Result<Vec<Stall>> {
        self.threads().call(|all| all.iter_mut().flat_map(|one| one.stalls.take()).collect())
    }

    /// Returns how well the engine has kept up since the last call. The first call starts the measurement.
    /// It is for a fabric that stays up: a run gets its timing from [`Self::halt`].
    pub fn take_timing(&self) -> io::Result<TimingSamples> {
        self.threads().call(take_timing)
    }

    /// Stops forwarding for good, and gives the final counts. The sockets stay open until the
    /// engine is dropped.
    pub fn halt(&self) -> io::Result<(Snapshot, Census, FlowReport, Timing)> {
        self.post.call(|steward, all| {
            all.iter_mut().for_each(Poller::stop);
            let timing = take_timing(all).timing();
            let (census, flows) = (with_whole(all, Census::of), with_whole(all, FlowReport::of));
            (snapshot(steward, all), census, flows, timing)
        })
    }
}

fn networks(all: &mut [Poller]) -> impl Iterator<Item = &mut Network> {
    all.iter_mut().map(|poller| &mut poller.network)
}

fn take_timing(all: &mut [Poller]) -> TimingSamples {
    let mut samples = TimingSamples::default();
    all.iter_mut().for_each(|poller| samples.add_concurrent(&poller.take_timing()));
    samples
}

fn crew(all: &mut [Poller]) -> Hands<'_> {
    Hands(networks(all).collect())
}

fn with_whole<R>(all: &[Poller], work: impl FnOnce(Whole) -> R) -> R {
    work(Whole(&all.iter().map(|poller| &poller.network).collect::<Vec<_>>()))
}

fn snapshot(steward: &Steward, all: &mut [Poller]) -> Snapshot {
    let mut snapshot = with_whole(all, |whole| steward.complete(Snapshot::of(whole), &whole));
    let drops = &mut snapshot.fabric.counters.drops;
    all.iter_mut().for_each(|poller| poller.add_kernel_drops(drops));
    snapshot
}
