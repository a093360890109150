//! Flows over the kernel's TCP, live or in a guest. One thread serves all their ends on this machine.
//!
//! A source connects when its flow is due, writes it, and closes its half. The destination reads all and closes
//! too, which tells the source that the flow has finished.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use xorfabric_dataplane::{Delivery, Rates};
use xorfabric_proto::FlowId;

use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SendFlags;
use socket2::{Domain, Socket, Type};
use xorfabric_dataplane::{Recorder, StallLog};
use xorfabric_deploy::Namespaces;
use xorfabric_proto::{Lane, NodeId, Time, address};

use super::flows::{TcpFlow, TcpPart, TcpPlan, ip_bytes};
use crate::Error;

/// The ports of the listeners. Each class has its own listener, so that its ACKs travel in that class. DCTCP has a
/// second set, since any other listener would refuse it ECN, and it would run as Reno.
pub(super) const PORTS: Range<u16> = 9000..9000 + 2 * Lane::COUNT as u16;
const DCTCP: &str = "dctcp";
/// The most bytes that are written or read at once, before other sockets get a turn.
const BLOCK: usize = 256 << 10;
const LONGEST_SLEEP: Time = Time::millis(1);

#[derive(Clone, Copy)]
enum Role {
    Listener,
    /// A sender, with the position of its flow and the bytes that it has yet to write.
    Source(usize, u64),
    /// A receiver, with the position of its flow and the bytes that it has read.
    Destination(usize, u64),
}

/// How well a thread that starts flows kept up: the TCP thread, or that of the workloads.
pub(crate) struct Lateness {
    /// How long after they were due the flows after the warm-up were started.
    pub(crate) lateness: Recorder,
    pub(crate) stalls: StallLog,
}

pub(crate) struct Tcp<'a> {
    plan: TcpPlan,
    namespaces: &'a Namespaces,
    epoll: OwnedFd,
    /// The open sockets, by file descriptor.
    sockets: FxHashMap<i32, (Socket, Role)>,
    /// The positions of the flows that have yet to start on this machine, the earliest last.
    due: Vec<usize>,
    /// The two addresses and the position of each flow whose connection has not been accepted yet.
    connecting: BTreeSet<([SocketAddr; 2], usize)>,
    /// Whether any flow comes from a host on another machine.
    has_remote_sources: bool,
    /// The number of flows that have started, and neither finished nor failed.
    open: usize,
    buffer: Vec<u8>,
    /// For each flow, its FCT and its `watched_bytes`.
    outcomes: Vec<(Option<Time>, u64)>,
    /// The positions of the flows whose socket has been closed since [`Self::take_ended`].
    ended: Vec<usize>,
    /// For each stream, the IP bytes that were received in each interval.
    bytes: Vec<Vec<u64>>,
    /// For each stream, what the flows of the plan's watchlist have delivered.
    rates: Vec<Rates>,
}

impl TcpPlan {
    fn congestion_of(&self, flow: &TcpFlow) -> Option<&str> {
        self.congestion[usize::from(flow.stream)].as_deref()
    }

    /// Returns the address of the listener for `flow`, and that listener's congestion control if it matters.
    fn listener_of(&self, flow: &TcpFlow) -> (SocketAddr, Option<&str>) {
        let dctcp = self.congestion_of(flow).filter(|&name| name == DCTCP);
        let port = PORTS.start + u16::from(flow.class) + dctcp.map_or(0, |_| Lane::COUNT as u16);
        ((address::of_host(flow.adapters[1]), port).into(), dctcp)
    }
}

fn socket(class: u8, congestion: Option<&str>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.set_tos_v4(u32::from(class) << 5)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_reuse_address(true)?;
    congestion.map_or(Ok(()), |name| socket.set_tcp_congestion(name.as_bytes()))?;
    Ok(socket)
}

impl<'a> Tcp<'a> {
    /// Opens the listeners, and tries each congestion control.
    pub(crate) fn open(plan: TcpPlan, namespaces: &'a Namespaces) -> Result<Self, Error> {
        for name in plan.congestion.iter().flatten().collect::<BTreeSet<_>>() {
            namespaces
                .run(&Vec::from_iter(namespaces.nodes().last().map(|host| (host, ()))), |()| {
                    socket(0, Some(name))
                })
                .map_err(|error| {
                    let known = std::fs::read_to_string(
                        "/proc/sys/net/ipv4/tcp_available_congestion_control",
                    )
                    .unwrap_or_default();
                    let remedy = format!(
                        "the hosts' kernel has: {}; live and without root, it may allow fewer",
                        known.trim()
                    );
                    Error::bad_input(
                        format!("cannot use `congestion = \"{name}\"`: {error}"),
                        remedy,
                    )
                })?;
        }
        let ending_here = plan.flows.iter().filter(|flow| namespaces.has(flow.adapters[1]));
        let places: BTreeSet<_> = ending_here
            .map(|flow| (NodeId::from(flow.adapters[1]), (plan.listener_of(flow), flow.class)))
            .collect();
        let listeners = namespaces.run(&Vec::from_iter(places), |&((at, congestion), class)| {
            let socket = socket(class, congestion)?;
            socket.bind(&at.into())?;
            socket.listen(i32::MAX).map(|()| socket)
        });
        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::during("watch sockets"))?;
        let (due, remote): (Vec<_>, _) =
            (0..plan.flows.len()).rev().partition(|&at| namespaces.has(plan.flows[at].adapters[0]));
        let ends = |flow: &TcpFlow| {
            [(address::of_host(flow.adapters[0]), flow.port).into(), plan.listener_of(flow).0]
        };
        let mut tcp = Self {
            has_remote_sources: !remote.is_empty(),
            connecting: remote.into_iter().map(|at| (ends(&plan.flows[at]), at)).collect(),
            outcomes: vec![(None, 0); plan.flows.len()],
            bytes: vec![Vec::new(); plan.congestion.len()],
            rates: vec![Rates::default(); plan.congestion.len()],
            plan,
            namespaces,
            epoll,
            sockets: FxHashMap::default(),
            due,
            open: 0,
            ended: Vec::new(),
            buffer: vec![0; BLOCK],
        };
        let watch_all = |all: Vec<_>| {
            all.into_iter().try_for_each(|socket| tcp.watch(socket, Role::Listener, EventFlags::IN))
        };
        listeners.and_then(watch_all).map_err(Error::during("open the hosts' TCP sockets"))?;
        Ok(tcp)
    }

    fn watch(&mut self, socket: Socket, role: Role, events: EventFlags) -> io::Result<()> {
        epoll::add(&self.epoll, &socket, EventData::new_u64(socket.as_raw_fd() as u64), events)?;
        self.sockets.insert(socket.as_raw_fd(), (socket, role));
        Ok(())
    }

    /// Makes [`Self::serve_ready`] also return each time that `timer` expires.
    pub(crate) fn wake_on(&self, timer: &OwnedFd) -> io::Result<()> {
        let data = EventData::new_u64(timer.as_raw_fd() as u64);
        Ok(epoll::add(&self.epoll, timer, data, EventFlags::IN | EventFlags::ET)?)
    }

    /// Returns when the next flow starts on this machine.
    pub(crate) fn next_due(&self) -> Time {
        self.due.last().map_or(Time::NEVER, |&at| self.plan.flows[at].start)
    }

    /// Returns whether any flow that starts on this machine has yet to end.
    pub(crate) fn is_sending(&self) -> bool {
        self.open > 0 || !self.due.is_empty()
    }

    /// Takes out what is known of the flows that have ended here since the last call, if any have.
    pub(crate) fn take_ended(&mut self) -> Option<TcpPart> {
        let take = |at: usize| {
            let (completion, bytes) = std::mem::take(&mut self.outcomes[at]);
            (self.plan.flows[at].id, completion, bytes)
        };
        let flows: Vec<_> = self.ended.drain(..).map(take).collect();
        (!flows.is_empty()).then_some(TcpPart { flows, bytes: Vec::new(), rates: Vec::new() })
    }

    /// Returns what is known of the flows so far, and has not been taken out.
    pub(crate) fn part(&self) -> TcpPart {
        let all = self.plan.flows.iter().zip(&self.outcomes);
        let known = all.filter(|(_, (completion, bytes))| completion.is_some() || *bytes > 0);
        let flows =
            known.map(|(flow, &(completion, bytes))| (flow.id, completion, bytes)).collect();
        TcpPart { flows, bytes: self.bytes.clone(), rates: self.rates.clone() }
    }

    /// Generates all TCP flows of a live run from `origin` on, until they have ended or `stop` is set. Sets `have_ended`
    /// once the flows that start on this machine have ended. The calling thread is left in some host's namespace.
    pub(crate) fn generate(
        mut self,
        origin: Instant,
        [stop, have_ended]: [&AtomicBool; 2],
    ) -> io::Result<(TcpPart, Lateness)> {
        let _ = rustix::thread::set_current_timer_slack(1.try_into().ok());
        let now = || Time::from(origin.elapsed());
        let mut lateness = Recorder::fine();
        let mut stalls = StallLog::recording();
        std::thread::sleep(origin.saturating_duration_since(Instant::now()));
        while !stop.load(Ordering::Relaxed) {
            if !self.is_sending() {
                have_ended.store(true, Ordering::Relaxed);
                if !self.has_remote_sources {
                    break;
                }
            }
            let sleep = (self.next_due() - now()).min(LONGEST_SLEEP);
            let timeout = Timespec { tv_sec: 0, tv_nsec: sleep.as_nanos() as _ };
            let wake_at = now() + sleep;
            // A signal only ends the sleep early.
            let _ =
                rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&timeout));
            let woke_at = now();
            stalls.record(wake_at, woke_at);
            while let start = self.next_due()
                && start <= now()
            {
                if start >= self.plan.warmup {
                    lateness.record((now() - start).as_nanos());
                }
                stalls.record(start, now());
                self.start_next()?;
            }
            self.serve_ready(Some(&Timespec::default()), now)?;
            stalls.record(woke_at, now());
        }
        // What is still unsent is given up, so that the fabric can empty.
        self.sockets
            .values()
            .for_each(|(socket, _)| _ = socket.set_linger(Some(std::time::Duration::ZERO)));
        Ok((self.part(), Lateness { lateness, stalls }))
    }

    /// Waits up to `timeout` for sockets that are ready, and does one step for each. `now` returns the time.
    pub(crate) fn serve_ready(
        &mut self,
        timeout: Option<&Timespec>,
        mut now: impl FnMut() -> Time,
    ) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 16];
        let ready =
            epoll::wait(&self.epoll, &mut events, timeout).map_or(&[][..], |(ready, _)| ready);
        ready.iter().try_for_each(|event| self.serve({ event.data }.u64() as i32, now()))
    }

    /// Starts the flow that is due next.
    pub(crate) fn start_next(&mut self) -> io::Result<()> {
        let Some(number) = self.due.pop() else { return Ok(()) };
        let flow = self.plan.flows[number];
        self.namespaces.enter(flow.adapters[0].into())?;
        let (socket, own) = (
            socket(flow.class, self.plan.congestion_of(&flow))?,
            address::of_host(flow.adapters[0]),
        );
        // A fixed source port gives the flow the same ECMP path in every run.
        let bind = |port| socket.bind(&SocketAddr::from((own, port)).into());
        bind(flow.port).or_else(|_| bind(0))?;
        let (listener, _) = self.plan.listener_of(&flow);
        match socket.connect(&listener.into()) {
            Err(error)
                if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
            {
                return Ok(());
            }
            _ => self
                .connecting
                .extend(socket.local_addr()?.as_socket().map(|from| ([from, listener], number))),
        }
        self.open += 1;
        self.watch(socket, Role::Source(number, flow.bytes), EventFlags::OUT)
    }

    /// Does one step for a socket that is ready. A connection that fails leaves its flow unfinished.
    fn serve(&mut self, descriptor: i32, now: Time) -> io::Result<()> {
        let Some((socket, role)) = self.sockets.get_mut(&descriptor) else { return Ok(()) };
        let TcpPlan { flows, warmup, duration, mtu, intervals, watchlist, .. } = &self.plan;
        let has_ended = match role {
            Role::Listener => {
                let (accepted, from) = match socket.accept() {
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::WouldBlock | ErrorKind::ConnectionAborted
                        ) =>
                    {
                        return Ok(());
                    }
                    accepted => accepted?,
                };
                let ends = from.as_socket().zip(socket.local_addr()?.as_socket());
                let first =
                    |ends| self.connecting.range((ends, 0)..=(ends, usize::MAX)).next().copied();
                let Some(found @ (_, number)) = ends.map(<[_; 2]>::from).and_then(first) else {
                    return Ok(());
                };
                self.connecting.remove(&found);
                accepted.set_nonblocking(true)?;
                return self.watch(accepted, Role::Destination(number, 0), EventFlags::IN);
            }
            Role::Source(number, _) if now >= flows[*number].stop => {
                socket.set_linger(Some(std::time::Duration::ZERO)).map(|()| true)
            }
            Role::Source(number, 0) => socket.read(&mut self.buffer).map(|_| {
                self.outcomes[*number].0 = Some(now - flows[*number].start);
                true
            }),
            Role::Source(_, left) => (|| {
                *left -= rustix::net::send(
                    &*socket,
                    &self.buffer[..BLOCK.min(*left as usize)],
                    SendFlags::NOSIGNAL,
                )? as u64;
                if *left == 0 {
                    socket.shutdown(Shutdown::Write)?;
                    epoll::modify(
                        &self.epoll,
                        &*socket,
                        EventData::new_u64(descriptor as u64),
                        EventFlags::IN,
                    )?;
                }
                Ok(false)
            })(),
            Role::Destination(number, taken) => socket.read(&mut self.buffer).map(|len| {
                let bytes = ip_bytes(*taken + len as u64, *mtu) - ip_bytes(*taken, *mtu);
                *taken += len as u64;
                let TcpFlow { id, stream: label, adapters: ends, .. } = flows[*number];
                intervals.add(&mut self.bytes[usize::from(label)], now, bytes);
                if let Some(interval) = intervals.at(now).filter(|_| !watchlist.is_empty()) {
                    let delivery =
                        Delivery { label, flow: Some(FlowId(id as u32)), ends, interval, bytes };
                    watchlist.record(&mut self.rates[usize::from(label)], delivery);
                }
                if (*warmup..*duration).contains(&now) {
                    self.outcomes[*number].1 += bytes;
                }
                len == 0
            }),
        };
        if has_ended.unwrap_or_else(|error| error.kind() != ErrorKind::WouldBlock)
            && let Some((_, role @ (Role::Source(at, _) | Role::Destination(at, _)))) =
                self.sockets.remove(&descriptor)
        {
            self.open -= usize::from(matches!(role, Role::Source(..)));
            self.ended.push(at);
        }
        Ok(())
    }
}
