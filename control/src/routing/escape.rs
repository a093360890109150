//! Shortest paths on lanes that may deadlock, beside escape lanes that cannot (Duato, 1995).
//!
//! The first lanes are tentative: a packet that is blocked there moves to its escape. On a torus or mesh without faults
//! the escape is dimension order, from which it may return at the next router. On any other graph the escape is
//! up*/down*, on the last lane. Up*/down* paths can be longer than the shortest, so a packet stays on that lane, or it
//! might loop for ever. If there is an escape lane to spare, the spare lane takes the hops that are both shortest and
//! allowed by up*/down*, and packets may return from it.

use xorfabric_proto::routes::{Choice, Choices, Role};
use xorfabric_proto::{PortId, RouterId};

use super::compass::Compass;
use super::turns::{Model, Networks};
use super::up_down::UpDown;
use super::{Arrival, Graph, Routing, Style};

/// The number of frames by which the queue straight ahead must be longer before a packet turns early.
///
/// A router sees only its own queues. Packets that turned at every shorter one would drift to the middle of their
/// rectangles of shortest paths and crowd there, on patterns that dimension order spreads evenly. Packets that pick
/// their first dimension by load and then keep straight stay spread, as in O1TURN (Seo et al., 2005).
const TURN_BIAS: u16 = 16;
/// The bias, in frames, against an escape in dimension order. It is small, since that escape is a shortest path too.
const ORDERED_ESCAPE_BIAS: u16 = 2;
/// The bias against an escape by up*/down*, which may be a long detour and is taken only if all else is blocked.
const LAST_RESORT_BIAS: u16 = u16::MAX;

enum Escape<'a> {
    DimensionOrder,
    UpDown(UpDown<'a>),
}

pub(super) struct Escaping<'a> {
    graph: &'a Graph<'a>,
    /// The turn models that decide between two tentative lanes. With `None` there is one tentative lane.
    networks: Option<Networks<'a>>,
    /// The directions, on a torus or mesh.
    compass: Option<Compass<'a>>,
    escape: Escape<'a>,
    escape_lanes: usize,
    is_adaptive: bool,
    has_spares: bool,
}

impl<'a> Escaping<'a> {
    pub(super) fn on_any_graph(graph: &'a Graph, escape_lanes: usize, is_adaptive: bool) -> Self {
        let escape = Escape::UpDown(UpDown::new(graph));
        Self {
            graph,
            networks: None,
            compass: None,
            escape,
            escape_lanes,
            is_adaptive,
            has_spares: false,
        }
    }

    /// Returns adaptive routing with escape lanes for a torus or mesh, or `None` for any other topology.
    pub(super) fn on_grid(graph: &'a Graph, networks: Option<Networks<'a>>) -> Option<Self> {
        let compass = Compass::new(graph.topology)?;
        let escape_lanes = compass.lanes();
        let escape = match graph.is_whole() {
            true => Escape::DimensionOrder,
            false => Escape::UpDown(UpDown::new(graph)),
        };
        let compass = Some(compass);
        Some(Self {
            graph,
            networks,
            compass,
            escape,
            escape_lanes,
            is_adaptive: true,
            has_spares: false,
        })
    }

    /// Returns the two networks of a turn `model` with their escape lanes, or what topology they need.
    pub(super) fn with_turns(graph: &'a Graph, model: Model) -> Result<Self, &'static str> {
        Networks::new(graph, model)
            .and_then(|networks| Self::on_grid(graph, Some(networks)))
            .ok_or("a torus or a mesh of two dimensions")
    }

    /// Lets routers misroute around a fault before the daemon knows of it.
    pub(super) fn with_spares(self) -> Self {
        Self { has_spares: true, ..self }
    }

    fn first_escape_lane(&self) -> usize {
        1 + usize::from(self.networks.is_some())
    }

    fn last_lane(&self) -> usize {
        self.first_escape_lane() + self.escape_lanes - 1
    }

    fn must_stay(&self, arrival: Arrival) -> bool {
        matches!(self.escape, Escape::UpDown(_)) && arrival.lane == self.last_lane()
    }

    fn add_shortest(&self, at: RouterId, to: RouterId, arrival: Arrival, choices: &mut Choices) {
        for (port, _) in self.graph.closer(at, to) {
            let allowed =
                self.networks.as_ref().map_or([true, false], |n| n.allow(at, to, arrival, port));
            let lanes = (0..2).filter(|&lane| allowed[lane]);
            choices.extend(lanes.map(|lane| Choice::new(port, lane).with_role(Role::Tentative)));
        }
    }

    fn add_escapes(&self, at: RouterId, to: RouterId, arrival: Arrival, choices: &mut Choices) {
        let (first, last) = (self.first_escape_lane(), self.last_lane());
        match &self.escape {
            // A packet may join anywhere, so its lane follows from whether the dateline is ahead.
            Escape::DimensionOrder => choices.extend(
                (self.compass.iter().flat_map(|compass| compass.first_legs(at, to)))
                    .map(|leg| Choice::new(leg.port, leg.dateline.map_or(last, |_| first))),
            ),
            Escape::UpDown(order) => {
                let came_down = |lane| arrival.lane == lane && order.came_down(at, arrival);
                let before = choices.len();
                if first < last && !self.must_stay(arrival) {
                    let closer = self.graph.closer(at, to);
                    let allowed =
                        closer.filter(|hop| !came_down(first) || order.goes_down(at, hop.1));
                    choices.extend(allowed.map(|(port, _)| Choice::new(port, first)));
                }
                if choices.len() == before {
                    let ports = order.ports(at, to, came_down(last));
                    choices.extend(ports.map(|port| Choice::new(port, last)));
                }
            }
        }
    }

    /// Returns the dimension along which `port` leads, on a torus or mesh.
    fn dimension(&self, at: RouterId, port: PortId) -> Option<usize> {
        self.compass.as_ref()?.heading(at, port).map(|(dimension, _)| dimension)
    }

    /// Makes a packet prefer its tentative choices, and among all of them those that go straight on.
    fn set_biases(&self, at: RouterId, arrival: Arrival, choices: &mut Choices) {
        let heading = self.dimension(at, arrival.port).filter(|_| !self.must_stay(arrival));
        let is_straight = |choice: &Choice| self.dimension(at, choice.port) == heading;
        let can_go_straight = heading.is_some()
            && choices.iter().any(|choice| choice.role == Role::Tentative && is_straight(choice));
        for choice in choices {
            let turn = if can_go_straight && !is_straight(choice) { TURN_BIAS } else { 0 };
            choice.bias = match (choice.role, &self.escape) {
                (Role::Tentative, _) => turn,
                (_, Escape::DimensionOrder) => turn + ORDERED_ESCAPE_BIAS,
                (_, Escape::UpDown(_)) => LAST_RESORT_BIAS,
            };
        }
    }

    /// Adds spare choices: the other neighbours from which a shortest path does not lead straight back.
    fn add_spares(&self, at: RouterId, to: RouterId, choices: &mut Choices) {
        let is_new = |choices: &Choices, port: PortId| choices.iter().all(|c| c.port != port);
        for (port, next) in self.graph.neighbors(at) {
            if is_new(choices, port)
                && (next == to || self.graph.closer(next, to).any(|hop| hop.1 != at))
            {
                choices.push(Choice::new(port, 0).with_role(Role::Spare));
            }
        }
    }
}

impl Routing for Escaping<'_> {
    fn style(&self) -> Style {
        Style {
            lanes: self.last_lane() + 1,
            is_adaptive: self.is_adaptive,
            reroutes: true,
            has_escapes: true,
        }
    }

    fn kind_of(&self, at: RouterId, arrival: Arrival) -> usize {
        let turn = self.networks.as_ref().map_or(0, |networks| networks.kind_of(at, arrival));
        let escape = match &self.escape {
            Escape::UpDown(order) if arrival.lane >= self.first_escape_lane() => {
                arrival.lane * 2 + usize::from(order.came_down(at, arrival))
            }
            _ => 0,
        };
        let heading = self.dimension(at, arrival.port).map_or(0, |dimension| dimension + 1);
        escape << 16 | if self.must_stay(arrival) { 0 } else { heading << 8 | turn }
    }

    fn choices(&self, at: RouterId, to: RouterId, arrival: Arrival) -> Choices {
        let mut choices = Choices::new();
        if !self.must_stay(arrival) {
            self.add_shortest(at, to, arrival, &mut choices);
        }
        self.add_escapes(at, to, arrival, &mut choices);
        self.set_biases(at, arrival, &mut choices);
        if self.has_spares && !choices.is_empty() {
            self.add_spares(at, to, &mut choices);
        }
        choices
    }
}
