//! The guests of one simulation, while it runs.

use std::collections::VecDeque;
use std::io;

use xorfabric_deploy::guest::{Sandbox, SandboxSpec};
use xorfabric_proto::wire::ethernet::UNTAGGED_LEN;
use xorfabric_proto::{HostId, Time};
use xorfabric_sim::{Guest, GuestSockets, INTERRUPT_LATENCY, NicSpec, Simulation};

use super::outcome::{EndedGuest, Outcome};
use super::plan::{self, IDLE, PLAN, Plan};
use super::stand_in;
use super::watchdog::Watchdog;
use crate::console::Progress;
use crate::cores::ClaimedCore;
use crate::traffic::{FlowList, Program, STOP_GRACE};
use crate::{Case, Error, program};

/// The most guests in one simulation.
const MOST_GUESTS: usize = 1024;
/// The least CPU time that a guest has for each step of its boot, whatever the watchdog's limit.
const BOOT_PATIENCE: Time = Time::millis(10_000);

struct Machine {
    host: HostId,
    sandbox: Sandbox,
    /// The guest, or when and how it was lost.
    guest: Result<Guest, (Time, io::Error)>,
}

pub(crate) struct Guests<'a> {
    case: &'a Case,
    progress: &'a Progress,
    programs: Vec<Program>,
    machines: Vec<Machine>,
    /// For each host, the position of its machine.
    positions: Vec<Option<usize>>,
    /// For each machine, when it next has work.
    next_events: Vec<Time>,
    /// The packets with which hosts that have no guest answer, each with its time.
    answers: VecDeque<(Time, HostId, Vec<u8>)>,
    _core: ClaimedCore,
}

impl<'a> Guests<'a> {
    /// Boots a guest for each host that needs one. Returns `None` if none does.
    pub(crate) fn boot(
        flow_list: &FlowList<'a>,
        progress: &'a Progress,
    ) -> Result<Option<Self>, Error> {
        let case = flow_list.case;
        let programs = Program::all(case)?;
        let hosts = plan::hosts(flow_list, &programs);
        if hosts.is_empty() {
            return Ok(None);
        } else if hosts.len() > MOST_GUESTS {
            let cause =
                format!("{} hosts need a guest, more than the limit of {MOST_GUESTS}", hosts.len());
            return Err(Error::bad_input(
                cause,
                "give most of them `reliable` flows, which need none",
            ));
        }
        xorfabric_deploy::allow_many_descriptors();
        let mut guests = Self {
            case,
            progress,
            programs,
            machines: Vec::new(),
            positions: vec![None; case.plan.tables.adapters.len()],
            next_events: vec![Time::ZERO; hosts.len()],
            answers: VecDeque::new(),
            // Only one process runs at any time, and waking one on another core takes far longer.
            _core: ClaimedCore::claim(),
        };
        progress.stage("booting")?;
        for (position, &host) in hosts.iter().enumerate() {
            progress.advance(position as f64 / hosts.len() as f64)?;
            guests.positions[host.index()] = Some(position);
            guests.boot_one(&Plan::new(flow_list, &guests.programs, host)?)?;
        }
        Ok(Some(guests))
    }

    fn boot_one(&mut self, plan: &Plan) -> Result<(), Error> {
        let (host, settings) = (plan.host, &self.case.scenario.guest);
        let spec = SandboxSpec {
            kernel: self.case.guest_kernel.clone().unwrap_or_default(),
            memory: settings.memory,
            init_arguments: vec!["guest".into(), "init".into()],
            files: vec![(PLAN.into(), serde_json::to_string(plan).map_err(Error::failed)?)],
        };
        let mut jail = std::process::Command::new(program::own()?);
        jail.args(["guest", "jail"]);
        let (sandbox, [calendar, nic]) = Sandbox::start(jail, &spec).map_err(|error| {
            Error::failed(format!("cannot confine the guest of {host}: {error}"))
                .remedy("guests need Linux 5.12, and user namespaces or root; `xorfabric doctor` checks that")
        })?;
        let rate = self.case.plan.tables.adapters[host.index()].link.nominal_rate();
        let watchdog =
            &mut Watchdog::new(&sandbox, self.progress, settings.watchdog.max(BOOT_PATIENCE));
        let spec = NicSpec {
            host,
            rate,
            packet_cost: settings.packet_cost,
            moderation: settings.moderation,
        };
        let guest = Guest::boot(GuestSockets { calendar, nic }, spec, watchdog);
        self.progress.check()?;
        match guest {
            Ok(guest) => self.machines.push(Machine { host, sandbox, guest: Ok(guest) }),
            Err(error) => return Err(EndedGuest::of(host, sandbox).boot_failure(self.case, &error)),
        }
        Ok(())
    }

    /// Returns the time up to which the `fabric` may run before [`Self::step`] must be called.
    #[inline]
    pub(crate) fn horizon(&self, fabric: &Simulation) -> Time {
        self.next_event().min(fabric.next_event() + INTERRUPT_LATENCY)
    }

    #[inline]
    pub(crate) fn next_event(&self) -> Time {
        let answer = self.answers.front().map_or(Time::NEVER, |(at, ..)| *at);
        self.next_events.iter().fold(answer, |first, &time| first.min(time))
    }

    /// Takes a `frame` that has reached `host`, and is no simulated traffic.
    #[inline]
    pub(crate) fn on_frame(&mut self, now: Time, host: HostId, frame: &[u8]) {
        match self.positions[host.index()] {
            Some(position) => {
                if let Ok(guest) = &mut self.machines[position].guest {
                    guest.on_frame(now, frame);
                    self.next_events[position] = guest.next_event();
                }
            }
            None => {
                let answer =
                    stand_in::answer(&frame[UNTAGGED_LEN..], &self.case.plan.tables.common);
                self.answers.extend(answer.map(|packet| (now + INTERRUPT_LATENCY, host, packet)));
            }
        }
    }

    /// Returns the guest of `host`, if it has one that has not been lost.
    pub(crate) fn of(&mut self, host: HostId) -> Option<&mut Guest> {
        self.machines[self.positions[host.index()]?].guest.as_mut().ok()
    }

    /// Does all that is due at the `fabric`'s time. No simulated host sends anything before `next_send`.
    pub(crate) fn step(&mut self, fabric: &mut Simulation, next_send: Time) {
        let now = fabric.now();
        while let Some((_, host, packet)) = self.answers.pop_front_if(|(at, ..)| *at <= now) {
            fabric.send(host, packet.len(), |bytes| bytes.copy_from_slice(&packet));
        }
        for position in 0..self.machines.len() {
            if self.next_events[position] > now {
                continue;
            }
            self.next_events[position] = Time::NEVER;
            let others = self.next_event();
            let machine = &mut self.machines[position];
            let Ok(guest) = &mut machine.guest else { continue };
            let last_link = self.case.plan.tables.adapters[machine.host.index()].link.reversed();
            let watchdog = &mut Watchdog::new(
                &machine.sandbox,
                self.progress,
                self.case.scenario.guest.watchdog,
            );
            match guest.step(fabric, next_send.min(others + last_link.delay), watchdog) {
                Ok(()) => self.next_events[position] = guest.next_event(),
                Err(error) => machine.lose(now, error),
            }
        }
    }

    /// Returns whether all programs and TCP flows have ended, and no NIC holds a packet.
    pub(crate) fn are_idle(&self) -> bool {
        let mut guests = self.machines.iter().flat_map(|machine| &machine.guest);
        guests.all(|guest| guest.state() == IDLE && guest.is_empty()) && self.answers.is_empty()
    }

    /// Lets the programs end that were stopped at the end of the drain, which is `now`. They have no fabric by then.
    pub(crate) fn wind_down(&mut self, now: Time) -> Result<(), Error> {
        for machine in &mut self.machines {
            let Ok(guest) = &mut machine.guest else { continue };
            let watchdog = &mut Watchdog::new(
                &machine.sandbox,
                self.progress,
                self.case.scenario.guest.watchdog,
            );
            if guest.state() != IDLE
                && let Err(error) = guest.run_unplugged(now + (3 * STOP_GRACE).into(), watchdog)
            {
                machine.lose(now, error);
            }
        }
        self.progress.check()
    }

    /// Ends all guests, and returns what they have left.
    pub(crate) fn finish(self) -> Outcome {
        let mut outcome = Outcome::new();
        for Machine { host, sandbox, guest } in self.machines {
            let programs = self.programs.iter().filter(|program| program.host == host);
            outcome.add(
                self.case,
                EndedGuest::of(host, sandbox),
                programs,
                guest.map(|guest| guest.dropped()),
            );
        }
        outcome
    }
}

impl Machine {
    fn lose(&mut self, now: Time, error: io::Error) {
        self.sandbox.end();
        self.guest = Err((now, error));
    }
}
