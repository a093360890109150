//! One router of a fabric and its hosts' adapters, as a process of their own.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use xorfabric_proto::table::Tables;
use xorfabric_proto::wire::hello::Card;
use xorfabric_proto::{NodeId, PortId, RouterId, Time, build};

use super::taps::Sources;
use super::words::{Answer, Call, Ending, PortSight, Request, Sight, Watch, Word};
use crate::engine::census::Remains;
use crate::engine::crew::{Crew, Hands, Order};
use crate::engine::flows::FlowPart;
use crate::engine::live::clock::{Clock, machine_instant, machine_time};
use crate::engine::live::exit::{Exit, Far};
use crate::engine::live::poller::Poller;
use crate::engine::live::stewardship::Wake;
use crate::engine::live::threads::Threads;
use crate::engine::meters::Pages;
use crate::engine::neighbors::Roster;
use crate::engine::network::Network;
use crate::engine::snapshot::Portion;
use crate::engine::whole::Whole;
use crate::engine::{Label, Meters, Snapshot, deadlock};
use crate::node::{Logic, Mismatch, Pick};
use crate::port::Socket;

/// As many as a label's 16 bits can tell apart.
const MOST_LABELS: usize = 1 << 16;
const MOST_INTERVALS: usize = 1 << 20;

/// What a member is started with, besides its tables.
#[non_exhaustive]
pub struct MemberOptions {
    /// One for each port of its router, in order.
    pub sockets: Vec<Socket>,
    /// Tells this fabric from any with other tables.
    pub fabric: u64,
    /// Sorts packets for the [`Census`](crate::Census).
    pub label: Label,
    /// Reads what [`Testbed::follow`](super::Testbed::follow) is given.
    pub picker: fn(&str) -> Option<Pick>,
    /// The cores on which it may forward. With none, the scheduler decides.
    pub cores: Vec<usize>,
    /// Whether it never sleeps.
    pub is_busy: bool,
}

impl Default for MemberOptions {
    fn default() -> Self {
        let (sockets, cores) = Default::default();
        Self { sockets, fabric: 0, label: |_| None, picker: |_| None, cores, is_busy: false }
    }
}

/// A running member. Its links stay closed until a testbed has taken it in. Dropping it closes its sockets.
pub struct Member {
    threads: Threads,
    desk: Arc<Mutex<Desk>>,
    bell: Sender<Wake>,
    wakes: Mutex<Receiver<Wake>>,
}

/// What is kept beside the poller, and used on its thread.
struct Desk {
    tables: Arc<Tables>,
    roster: Roster,
    sources: Sources,
    /// The last that was made.
    sight: Sight,
}

impl Member {
    /// Starts `router` of these verified tables.
    pub fn start(
        tables: Arc<Tables>,
        router: RouterId,
        options: MemberOptions,
    ) -> io::Result<Self> {
        let MemberOptions { sockets, fabric, label, picker, cores, is_busy } = options;
        let is_apart = |ports: &&Vec<_>| {
            let owns = |index: usize| tables.routers[index].thread == index;
            tables.common.is_apart()
                && ports.len() == sockets.len()
                && (0..tables.routers.len()).all(owns)
        };
        let ports = tables.routers.get(router.index()).map(|table| &table.ports).filter(is_apart);
        let ports = ports.ok_or_else(|| io::Error::other("the sockets do not match the tables"))?;

        // A network's exits are its hosts' in order, and then those that it is given.
        let mut ends: Vec<_> = ports.iter().zip(0..).zip(sockets).collect();
        ends.sort_by_key(|((port, _), _)| (port.peer.router().is_some(), port.peer));
        let to_routers = ends.iter().filter(|((port, _), _)| port.peer.router().is_some());
        let places: Vec<_> =
            to_routers.map(|&((_, index), _)| (router.into(), PortId::new(index))).collect();
        let exits = ends.into_iter().map(|(_, socket)| Exit::new(socket, Far::Outside)).collect();

        let mut network = Network::new(&tables, Some(router.index()), &places, label, 0)?;
        let now = machine_time(Instant::now());
        (network.env.now, network.origin, network.env.window) = (now, now, now..Time::NEVER);
        let life = RandomState::new().hash_one(now).max(1);
        let roster = Roster::new(&mut network, &tables, build!(Card { router, fabric, life }));

        let ((bell, wakes), mut threads) = (mpsc::channel(), Threads::default());
        threads.add(&cores, |doorbell| {
            let poller = Poller::new(network, exits, Clock::of_machine(), None, doorbell)?;
            Ok(poller.apart(is_busy).reporting_to(bell.clone()))
        })?;
        let sight = Sight { life, ..Sight::default() };
        let desk = Desk { tables, roster, sources: Sources::new(picker), sight };
        Ok(Self { threads, desk: Arc::new(Mutex::new(desk)), bell, wakes: Mutex::new(wakes) })
    }

    fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Desk, &mut Poller) -> R + Send + 'static,
    ) -> io::Result<R> {
        let desk = self.desk.clone();
        self.threads.call_one(0, move |poller| {
            work(&mut desk.lock().unwrap_or_else(PoisonError::into_inner), poller)
        })
    }

    /// Does as it is asked. An error means that the call is not for this fabric, or that the member has been halted.
    pub fn answer(&self, Call(request): Call) -> io::Result<Word> {
        self.call(|desk, poller| {
            let answer = desk.serve(poller, request);
            let answer =
                answer.ok_or_else(|| io::Error::other("a call does not fit the tables"))?;
            Ok(Word { sight: desk.look(poller), answer: Some(answer) })
        })?
    }

    /// How things stand: at once if the health of a link has changed since the last call, and else after a `wait`.
    pub fn news(&self, wait: Duration) -> io::Result<Word> {
        if !wait.is_zero() {
            let _ = self.wakes.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(wait);
        }
        self.call(|desk, poller| {
            poller.listen_again();
            poller.network.env.news_at = Time::NEVER;
            Word { sight: desk.look(poller), answer: None }
        })
    }

    /// Ends the wait of [`Self::news`].
    pub fn interrupt(&self) {
        // The other end is our own.
        let _ = self.bell.send(Wake::News);
    }

    /// Goes on without a testbed: lets its adapters send, and stops copying packets for it.
    pub fn carry_on(&self) -> io::Result<()> {
        self.call(|desk, poller| {
            Hands(vec![&mut poller.network]).obey(vec![Order::Hold(false)]);
            desk.sources.close();
        })
    }

    /// The counters of its own nodes and links.
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        self.call(|_, poller| portion(poller).snapshot)
    }

    /// Those that are cheap to read.
    pub fn meters(&self) -> io::Result<Meters> {
        self.call(|_, poller| meters(poller))
    }
}

impl Word {
    /// Whether the member has been taken in, and forwards on each link as soon as its peer is there.
    pub fn is_forwarding(&self) -> bool {
        self.sight.is_invited
    }

    /// The ports of the member's router whose links stay closed, each with the reason.
    pub fn mismatches(&self) -> impl Iterator<Item = (PortId, Mismatch)> {
        self.sight.ports.iter().filter_map(|port| Some((port.place.1, port.mismatch?)))
    }
}

fn portion(poller: &mut Poller) -> Portion {
    let mut portion = Portion::of(Whole(&[&poller.network]));
    poller.add_kernel_drops(&mut portion.snapshot.fabric.counters.drops);
    portion
}

fn meters(poller: &mut Poller) -> Meters {
    let mut meters = Meters::of(Whole(&[&poller.network]));
    poller.add_kernel_drops(&mut meters.counters.drops);
    meters
}

impl Desk {
    fn look(&mut self, poller: &Poller) -> Sight {
        let (network, sight) = (&poller.network, &mut self.sight);
        let of_node = |(&id, node): (&NodeId, _)| {
            Logic::ports(node).iter().enumerate().map(move |(index, port)| PortSight {
                place: (id, PortId::new(index)),
                health: port.health(),
                lost: port.lost,
                mismatch: port.mismatch(),
            })
        };
        sight.ports = network.ids.iter().zip(&network.nodes).flat_map(of_node).collect();
        (sight.number, sight.counters) = (sight.number + 1, network.env.counters.clone());
        sight.clone()
    }

    /// `None` if the `request` does not fit.
    fn serve(&mut self, poller: &mut Poller, request: Request) -> Option<Answer> {
        let (network, tables) = (&mut poller.network, &*self.tables);
        match request {
            Request::Obey(orders) => {
                orders.iter().all(|order| order.fits(tables)).then_some(())?;
                let changes = |order| matches!(order, &Order::Routes(..) | &Order::Coding { .. });
                self.sight.is_changed |= orders.iter().any(changes);
                Hands(vec![network]).obey(orders);
            }
            Request::Meet(lives) => {
                self.roster.meet(network, tables, &lives);
                self.sight.is_invited = true;
            }
            Request::Doubt(router) => self.roster.with_ports(network, tables, |port, env| {
                if port.peer.0 == router.into() {
                    port.doubt(env);
                }
            }),
            Request::Watch(Watch { start, run: None }) => network.origin = start,
            Request::Watch(Watch { start, run: Some(([from, to], labels)) }) => {
                network.env.refused.resize(Some(labels).filter(|&count| count <= MOST_LABELS)?, 0);
                poller.watch(machine_instant(start), &(from..to));
            }
            Request::Post(orders, flows) => {
                orders.iter().all(|order| order.fits(&tables.common)).then_some(())?;
                network.post(&orders, flows);
            }
            Request::KeepHistory(interval, count) => {
                network
                    .keep_history(interval, Some(count).filter(|&count| count <= MOST_INTERVALS)?);
            }
            Request::Drain => {
                let (is_empty, carried) = Hands(vec![network]).drain();
                return Some(Answer::Emptiness(is_empty, carried));
            }
            Request::IsEmpty => {
                let ports = network.nodes.iter().flat_map(Logic::ports);
                let carried = ports.map(|port| port.link.packets).sum();
                return Some(Answer::Emptiness(poller.is_empty(), carried));
            }
            Request::Blocked => return Some(Answer::Blocked(deadlock::blocked(Whole(&[network])))),
            Request::Holds(questions) => {
                return Some(Answer::Holds(deadlock::answer(Whole(&[network]), &questions)));
            }
            Request::Portion => return Some(Answer::Portion(portion(poller).into())),
            Request::Meters => return Some(Answer::Meters(meters(poller).into())),
            Request::Pages => return Some(Answer::Pages(Pages::take(network))),
            Request::Stalls => return Some(Answer::Stalls(poller.stalls.take())),
            Request::Timing => return Some(Answer::Timing(poller.take_timing().into())),
            Request::Read(wanted) => {
                return Some(Answer::Reading(self.sources.read(network, &wanted)));
            }
            Request::Halt => {
                poller.stop();
                let timing = poller.take_timing();
                let network = &poller.network;
                let (remains, flows) = (Remains::of(Whole(&[network])), FlowPart::of(network));
                let ending = Ending { portion: portion(poller), remains, flows, timing };
                return Some(Answer::Ending(ending.into()));
            }
        }
        Some(Answer::Done)
    }
}
