//! How a router forwards the pieces of parity. The first router writes a piece's path into it, and the others take the
//! turns that they find there. A piece for which the first router has no path takes the routes, like any packet.

use xorfabric_proto::faults::Health;
use xorfabric_proto::overlay::{DisjointPaths, SourceRoute};
use xorfabric_proto::random::{mix, reduce};
use xorfabric_proto::table::{Common, RouterTable};
use xorfabric_proto::wire::coding::Turn;
use xorfabric_proto::wire::ip::Packet;
use xorfabric_proto::wire::original::Encapsulation;
use xorfabric_proto::wire::parity::{self, Kind, Shim};
use xorfabric_proto::{Lane, NodeId, PortId, address};

use super::{DropReason, Metadata, Router};

pub(super) struct SourceRouting {
    pub(super) paths: DisjointPaths,
    encapsulation: Encapsulation,
    /// The first routing lane of the paths.
    first_lane: usize,
}

impl SourceRouting {
    /// Returns `None` if the fabric has no parity.
    pub(super) fn new(common: &Common, table: &RouterTable) -> Option<Self> {
        Some(Self {
            first_lane: common.parity?.first_lane,
            paths: table.overlay.paths.clone(),
            encapsulation: Encapsulation::of(common),
        })
    }
}

/// What a packet's source route says.
pub(super) enum Directions {
    /// The packet has none, and takes the routes.
    None,
    /// The packet leaves by this port and lane.
    Leave(PortId, Lane),
    /// The packet is at the router of its destination.
    Arrived,
    /// The packet goes no further.
    Drop(DropReason),
}

impl Router {
    /// Returns whether `lane` is one of the paths' own.
    pub(super) fn is_source_routed(&self, lane: Lane) -> bool {
        let lanes = self.source_routing.as_ref().zip(self.common.lanes.routing_lane(lane));
        lanes.is_some_and(|(own, lane)| lane >= own.first_lane)
    }

    /// Takes the next turn of the IP packet in `bytes`, which has come with this `metadata`.
    pub(super) fn follow_source_route(&self, bytes: &mut [u8], metadata: Metadata) -> Directions {
        let (Some(own), Some(lane)) =
            (&self.source_routing, self.common.lanes.routing_lane(metadata.lane))
        else {
            return Directions::None;
        };
        let (shim_at, class_lane) =
            (own.encapsulation.parity_shim_offset(bytes), metadata.lane.index() - lane);
        let leave =
            |turn: Turn| Directions::Leave(turn.port, Lane::new(class_lane + turn.lane.index()));
        if lane >= own.first_lane {
            let is_sound = |turn: Turn| {
                self.can_take(turn)
                    && (lane..self.common.lanes.per_class()).contains(&turn.lane.index())
            };
            return match shim_at.map(|at| parity::take_turn(&mut bytes[at..])) {
                Some(Some(turn)) if is_sound(turn) => leave(turn),
                Some(None) => Directions::Arrived,
                _ => Directions::Drop(DropReason::Malformed),
            };
        }
        let is_first =
            !metadata.is_own && self.switch.ports[metadata.port.index()].peer.0.host().is_some();
        let entering = shim_at.filter(|_| is_first).and_then(|at| {
            let host = address::node_at(Packet::parse(bytes)?.destination())?.host()?;
            let (paths, (shim, _)) = (own.paths.to(host), Shim::parse(&bytes[at..])?);
            let number = self.path_of(paths, shim, class_lane)?;
            let is_spare =
                matches!(shim.kind, Kind::Parity | Kind::Copy) && number != usize::from(shim.path);
            // The paths that are left may have no room for more than the packets themselves.
            if is_spare && self.waiting_for(&paths[number], class_lane) > 0 {
                return Some(Directions::Drop(DropReason::ControlLoss));
            }
            parity::set_route(&mut bytes[at..], number, &paths[number][1..])
                .then(|| leave(paths[number][0]))
        });
        entering.unwrap_or(Directions::None)
    }

    /// Returns the port and lane by which a piece on `lane` leaves the fabric, if it is for a host of this router. The
    /// error is the port, if its link has failed.
    pub(super) fn last_hop(
        &self,
        to: NodeId,
        lane: Lane,
    ) -> Option<Result<(PortId, Lane), PortId>> {
        let at =
            self.switch.ports.iter().position(|port| port.peer.0 == to && to.host().is_some())?;
        let (port, lane) =
            (PortId::new(at), Lane::new(lane.index() - self.common.lanes.routing_lane(lane)?));
        Some(if self.switch.ports[at].health() == Health::Down {
            Err(port)
        } else {
            Ok((port, lane))
        })
    }

    /// Returns the bytes that wait for the first link of `path`, in the class that starts at `class_lane`.
    fn waiting_for(&self, path: &SourceRoute, class_lane: usize) -> u64 {
        self.switch.queue(path[0].port, Lane::new(class_lane + path[0].lane.index())).bytes()
    }

    /// Returns which of the `paths` a piece takes. That is its own, unless that has failed. Then it is the path that the
    /// segment can do without, so two of its pieces may as well share another.
    fn path_of(&self, paths: &[SourceRoute], shim: Shim, class_lane: usize) -> Option<usize> {
        let works = |&number: &usize| {
            paths.get(number).and_then(|path| path.first()).is_some_and(|first| {
                let port = &self.switch.ports[first.port.index()];
                port.health() == Health::Up
                    && !port.watch.dropping.contains(Lane::new(class_lane + first.lane.index()))
            })
        };
        Some(shim.path.into()).filter(works).or_else(|| {
            let others = || (0..paths.len()).filter(works);
            // Sequence numbers step by the length of a segment, so they are hashed.
            others().nth(reduce(mix(0, shim.sequence.into()), others().count() as u64) as usize)
        })
    }
}
