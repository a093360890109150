//! Which of its route choices a packet takes: by ECMP hash or by load, and around links that have failed.

use xorfabric_proto::faults::Health;
use xorfabric_proto::random::{mix, reduce};
use xorfabric_proto::routes::{Choice, Role};
use xorfabric_proto::table::{self, Common, Selection};
use xorfabric_proto::{Lane, PortId, RouterId, Time};

use super::blocked_lanes::BlockedLanes;
use crate::node::flow_control::FlowControl;
use crate::node::switch::Switch;

const FLOWLETS: usize = 2048;
/// Each load counts as this many frames more, so that a short queue does not outweigh a long path.
const BIAS_FRAMES: u64 = 4;

/// One packet's route choices, with the state of the switch at this moment.
#[derive(Clone, Copy)]
pub(super) struct Options<'a> {
    pub(super) switch: &'a Switch,
    pub(super) now: Time,
    /// The choices that the routes give the packet. There is at least one.
    pub(super) choices: &'a [Choice],
    /// The priority of routing lane 0 in the packet's class.
    pub(super) first_lane: usize,
    /// The packet's ingress port, by which it goes back only for an escape.
    pub(super) back: Option<PortId>,
    pub(super) flow_hash: u16,
    pub(super) ttl: u8,
}

impl Options<'_> {
    pub(super) fn way(&self, choice: Choice) -> (PortId, Lane) {
        (choice.port, Lane::new(self.first_lane + usize::from(choice.lane)))
    }

    fn health(&self, choice: Choice) -> Health {
        self.switch.ports[choice.port.index()].health()
    }

    fn is_paused(&self, choice: Choice) -> bool {
        self.switch.ports[choice.port.index()].flow.nearly_paused().contains(self.way(choice).1)
    }

    fn of_role(&self, role: Role) -> impl Iterator<Item = Choice> + Clone {
        let turns_back =
            move |choice: &Choice| role != Role::Committed && Some(choice.port) == self.back;
        self.choices
            .iter()
            .copied()
            .filter(move |choice| choice.role == role && !turns_back(choice))
    }

    fn working(&self, role: Role) -> impl Iterator<Item = Choice> + Clone {
        self.of_role(role).filter(|&choice| self.health(choice) == Health::Up)
    }

    /// Returns a choice whose link is only suspected, and so may yet come back.
    pub(super) fn suspected(&self) -> Option<Choice> {
        let mut own = self.choices.iter().copied().filter(|choice| choice.role != Role::Spare);
        own.rfind(|&choice| self.health(choice) == Health::Suspected)
    }

    /// Returns the bytes ahead of a packet that takes `choice`: all that wait for the link or are on it, those of its
    /// own lane once more, and those that the next router is known to hold on that lane.
    fn load(&self, choice: Choice, frame: u64) -> u64 {
        let (port, lane) = self.way(choice);
        let state = &self.switch.ports[port.index()];
        let on_link = frame / 2 * u64::from(state.link.free_at() > self.now);
        state.depth.level()
            + on_link
            + self.switch.queue(port, lane).bytes()
            + state.flow.held_by_peer(lane)
    }
}

/// The flowlet state of the flows that hash to one entry. Each flow's choice is its ECMP choice advanced by `shift`, so
/// flows that share an entry keep their paths too.
#[derive(Clone, Copy, Default)]
struct Flowlet {
    shift: u16,
    /// Whether the flows have had to take their escape, and so keep to it.
    has_escaped: bool,
    port: PortId,
    /// When the flowlet ends, on a clock that stands still while `port` is paused. Until then, the flowlet's last
    /// packet may still be held up.
    until: Time,
}

pub(super) struct Steering {
    settings: table::Steering,
    salt: u64,
    frame: u64,
    /// Counts decisions, so that ties fall differently each time.
    turn: u64,
    flowlets: Vec<Flowlet>,
}

impl Steering {
    pub(super) fn new(common: &Common, id: RouterId) -> Self {
        let settings = common.steering;
        // A flow that is picked by hash has no flowlets, but must keep to its escape.
        let remembers = settings.selection == Selection::Flowlet
            || settings.selection == Selection::Hash && settings.has_escapes;
        Self {
            settings,
            salt: common.salt(id),
            frame: common.plain_frame() as u64,
            turn: 0,
            flowlets: vec![Flowlet::default(); FLOWLETS * usize::from(remembers)],
        }
    }

    /// Returns a flow's ECMP index among `count` equal choices.
    #[inline(always)]
    pub(super) fn place(&self, flow_hash: u16, count: usize) -> usize {
        reduce(mix(self.salt, flow_hash.into()), count as u64) as usize
    }

    /// Returns the port and lane for an arriving packet. The error is the port of the failed link at which it is lost.
    #[inline(never)]
    pub(super) fn pick(
        &mut self,
        options: &Options,
        blocked_lanes: &mut BlockedLanes,
    ) -> Result<(PortId, Lane), PortId> {
        let choice = match *options.choices {
            [only] if options.health(only) == Health::Up => return Ok(options.way(only)),
            _ => self.best(options)?,
        };
        if options.is_paused(choice) {
            blocked_lanes.add_packet(options.now, options.way(choice));
        }
        Ok(options.way(choice))
    }

    fn best(&mut self, options: &Options) -> Result<Choice, PortId> {
        if self.settings.selection == Selection::Fixed {
            let choice = self
                .by_hash(options, options.of_role(Role::Committed))
                .unwrap_or(options.choices[0]);
            return Some(choice)
                .filter(|_| options.health(choice) != Health::Down)
                .ok_or(choice.port);
        }
        let spare = (options.ttl >= self.settings.least_spare_ttl).then_some(Role::Spare);
        let mut roles = [Role::Tentative, Role::Committed].into_iter().chain(spare);
        let picked =
            roles.find(|&role| options.working(role).next().is_some()).and_then(|role| match self
                .settings
                .selection
            {
                Selection::Packet => {
                    self.open(options).or_else(|| self.least(options, options.working(role)))
                }
                Selection::Spray => self.by_chance(options.working(role)),
                _ if self.flowlets.is_empty() => self.shifted(options, role, 0),
                _ => self.for_flowlet(options, role),
            });
        let is_down = |choice: &&Choice| options.health(**choice) == Health::Down;
        let failed = || options.choices.iter().find(is_down).unwrap_or(&options.choices[0]).port;
        picked.or_else(|| options.suspected()).ok_or_else(failed)
    }

    /// Returns a new choice for a packet whose `way` has been paused for too long. Returns `None` if the packet has no
    /// committed choice that works, and so may not wait while it is charged.
    pub(super) fn pick_again(&mut self, options: &Options, way: (PortId, Lane)) -> Option<Choice> {
        let escapes = || options.working(Role::Committed);
        let own = escapes().find(|&choice| options.way(choice) == way);
        if self.settings.selection == Selection::Packet {
            return self.open(options).or(own).or_else(|| self.least(options, escapes()));
        } else if own.is_some() {
            return own;
        } else if self.settings.selection == Selection::Spray {
            return self.by_chance(escapes());
        }
        let slot = self.slot(options);
        let Some(flowlet) = self.flowlets.get_mut(slot) else {
            return self.shifted(options, Role::Committed, 0);
        };
        flowlet.has_escaped = true;
        let shift = flowlet.shift;
        self.shifted(options, Role::Committed, shift)
            .inspect(|&choice| self.prolong(options, choice))
    }

    /// Returns the least loaded choice that is not paused. The tables say by their bias when an escape is worth taking.
    fn open(&mut self, options: &Options) -> Option<Choice> {
        let all = options.working(Role::Tentative).chain(options.working(Role::Committed));
        let is_open =
            |&choice: &Choice| !options.is_paused(choice) && Some(choice.port) != options.back;
        self.least(options, all.filter(is_open))
    }

    fn least(&mut self, options: &Options, among: impl Iterator<Item = Choice>) -> Option<Choice> {
        self.turn += 1;
        let tie = mix(self.salt, self.turn);
        among.min_by_key(|&choice| {
            let bias = self.frame * (BIAS_FRAMES + u64::from(choice.bias));
            let cost = (options.load(choice, self.frame) + bias) * u64::from(choice.weight);
            (
                options.is_paused(choice),
                cost,
                mix(tie, (choice.port.index() << 8) as u64 | u64::from(choice.lane)),
            )
        })
    }

    fn by_chance(&mut self, mut among: impl Iterator<Item = Choice> + Clone) -> Option<Choice> {
        self.turn += 1;
        among.nth(reduce(mix(self.salt, self.turn), among.clone().count() as u64) as usize)
    }

    fn by_hash(
        &self,
        options: &Options,
        mut among: impl Iterator<Item = Choice> + Clone,
    ) -> Option<Choice> {
        among.nth(self.place(options.flow_hash, among.clone().count()))
    }

    /// Returns the flow's ECMP choice, advanced by `shift`. A fault moves only the flows of the failed link.
    fn shifted(&self, options: &Options, role: Role, shift: u16) -> Option<Choice> {
        let count = options.of_role(role).count();
        let place =
            (self.place(options.flow_hash, count) + usize::from(shift)).checked_rem(count)?;
        let own = options.of_role(role).nth(place).filter(|&own| options.health(own) == Health::Up);
        own.or_else(|| {
            self.by_hash(
                &Options { flow_hash: !options.flow_hash, ..*options },
                options.working(role),
            )
        })
    }

    fn slot(&self, options: &Options) -> usize {
        mix(self.salt, options.flow_hash.into()) as usize % FLOWLETS
    }

    fn for_flowlet(&mut self, options: &Options, role: Role) -> Option<Choice> {
        let slot = self.slot(options);
        let mut flowlet = self.flowlets[slot];
        if flowlet.until <= unpaused_time(options, flowlet.port) {
            flowlet = Flowlet::default();
            if self.settings.selection == Selection::Flowlet {
                let best = self.least(options, options.working(role))?;
                let (place, count) =
                    (options.of_role(role).position(|c| c == best)?, options.of_role(role).count());
                flowlet.shift =
                    ((place + count - self.place(options.flow_hash, count)) % count) as u16;
            }
            self.flowlets[slot] = flowlet;
        }
        let escape =
            flowlet.has_escaped.then(|| self.shifted(options, Role::Committed, flowlet.shift));
        let choice = escape.flatten().or_else(|| self.shifted(options, role, flowlet.shift))?;
        self.prolong(options, choice);
        Some(choice)
    }

    fn prolong(&mut self, options: &Options, Choice { port, .. }: Choice) {
        let (slot, state) = (self.slot(options), &options.switch.ports[port.index()]);
        let wait = state.link.time_for(state.depth.level()) + self.settings.flowlet_gap;
        let flowlet = &mut self.flowlets[slot];
        (flowlet.port, flowlet.until) = (port, unpaused_time(options, port) + wait);
    }
}

/// Returns the total time so far in which no lane of `port` was paused.
fn unpaused_time(options: &Options, port: PortId) -> Time {
    options.now - options.switch.ports[port.index()].flow.paused_time(options.now)
}
