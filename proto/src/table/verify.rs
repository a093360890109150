//! The checks of tables that have come over a socket.

use super::{Common, PortTable, Tables};
use crate::faults::Update;
use crate::overlay::{MAX_DISJOINT, Overlay};
use crate::routes::Routes;
use crate::settings::Drain;
use crate::spans::PortCoding;
use crate::wire::{coding, order, parity, rate as shim, repair};
use crate::{NodeId, RouterId, Time};

impl Tables {
    /// Checks that every port, node and lane that the tables name exists, so that nodes can index
    /// by them.
    pub fn verify(&self) -> Result<(), String> {
        let common = &self.common;
        let nodes: Vec<_> = self.nodes().collect();
        let ensure = |holds: bool, node: NodeId, what: &str| {
            holds.then_some(()).ok_or_else(|| format!("the table of {node} has {what}"))
        };
        for &(node, ports) in &nodes {
            for (index, port) in ports.iter().enumerate() {
                let back = nodes
                    .get(port.peer.position(self.routers.len()))
                    .filter(|peer| peer.0 == port.peer)
                    .and_then(|peer| peer.1.get(port.peer_port.index()));
                let mutual = back.is_some_and(|b| b.peer == node && b.peer_port.index() == index);
                ensure(mutual, node, "a link that its peer lacks")?;
                ensure(node.router().or(port.peer.router()).is_some(), node, "no router")?;
                ensure(port.coding.fits(ports.len()), node, "an impossible decoding path")?;
                let counts_fit =
                    port.disjoint_paths.iter().all(|&count| usize::from(count) <= MAX_DISJOINT);
                ensure(counts_fit, node, "too many disjoint paths")?;
                ensure(
                    port.groups.iter().all(|own| own.group.fits()),
                    node,
                    "an impossible collective",
                )?;
                let fine_pfc_fits = port
                    .fine_pfc
                    .is_none_or(|fine| fine.round_trips > 0 && common.int_md().is_some());
                ensure(fine_pfc_fits, node, "impossible settings of F-PFC")?;
            }
        }
        for (router, &(node, ports)) in self.routers.iter().zip(&nodes) {
            ensure(self.fits(&router.routes, ports), node, "a route to a missing port or lane")?;
            let overlay_fits = router.overlay.fits(ports.len(), common.lanes.per_class());
            ensure(overlay_fits, node, "a path or a tree with a missing port or lane")?;
            ensure(router.thread < self.routers.len(), node, "more threads than routers")?;
        }
        let coding_fits = common.coding.is_none_or(|settings| {
            let most = match settings.drain {
                Drain::Segment => coding::MAX_SEGMENT,
                _ => coding::MAX_GROUP,
            };
            (2..=most).contains(&settings.group) && common.lanes.recovery().is_some()
        });
        let sizes_fit =
            common.host_mtu <= common.fabric_mtu && common.fabric_mtu <= Common::LARGEST_MTU;
        let timers_run = common.hellos.is_none_or(|hellos| hellos.interval > Time::ZERO);
        let ring_fits =
            common.ring.is_none_or(|ring| Common::RINGS.contains(&ring) && common.hellos.is_some());
        let repair_fits = common.repair.is_none_or(|settings| {
            settings.packets.is_none_or(|count| count <= repair::MAX_PACKETS)
                && settings.longest_packet.saturating_add(repair::MAX_OVERHEAD) <= common.fabric_mtu
        });
        let parity_fits = common.parity.is_none_or(|settings| {
            settings.turns <= parity::MAX_TURNS
                && settings.repair.longest_packet.saturating_add(parity::overhead(settings.turns))
                    <= common.fabric_mtu
        });
        let rates_fit = common.rate_control.is_none()
            || common.host_mtu.saturating_add(shim::LEN) <= common.fabric_mtu;
        let order_fits = common.reordering.is_none()
            || common.host_mtu.saturating_add(order::LEN) <= common.fabric_mtu;
        let links_run = self
            .faults
            .iter()
            .all(|fault| fault.degradation.rate.is_none_or(|rate| rate.as_bps() > 0));
        (coding_fits
            && links_run
            && order_fits
            && common.int.is_none_or(|int| {
                common.host_mtu.saturating_add(int.source_len()) <= common.fabric_mtu
            })
            && common.lanes.is_sound()
            && rates_fit
            && repair_fits
            && parity_fits
            && sizes_fit
            && ring_fits
            && timers_run
            && common.host_count == self.adapters.len())
        .then_some(())
        .ok_or_else(|| "the tables' common settings contradict each other".into())
    }

    /// Checks that `update` fits these tables: every router, port and lane that its routes and coding tables name
    /// exists.
    pub fn verify_update(&self, update: &Update) -> Result<(), String> {
        let routers = || (0..).map(RouterId::new);
        let routes_fit = update.routes.as_ref().is_none_or(|all| {
            all.len() == self.routers.len()
                && all.iter().zip(routers()).all(|(new, router)| self.takes_routes(router, new))
        });
        let coding_fits = update.coding.is_empty()
            || update.coding.len() == self.routers.len()
                && update.coding.iter().zip(routers()).all(|(new, id)| self.takes_coding(id, new));
        let overlays_fit =
            update.overlays.iter().zip(routers()).all(|(new, id)| self.takes_overlay(id, new));
        (routes_fit && coding_fits && overlays_fit)
            .then_some(())
            .ok_or("the update is for another fabric".into())
    }

    /// Returns whether `routes` fit the fabric and the ports of `router`, so that they can be installed there.
    pub fn takes_routes(&self, router: RouterId, routes: &Routes) -> bool {
        self.routers.get(router.index()).is_some_and(|table| self.fits(routes, &table.ports))
    }

    /// Returns whether `overlay` fits `router`, so that it can be installed there.
    pub fn takes_overlay(&self, router: RouterId, overlay: &Overlay) -> bool {
        let lanes = self.common.lanes.per_class();
        self.routers.get(router.index()).is_some_and(|table| overlay.fits(table.ports.len(), lanes))
    }

    /// Returns whether the coding tables in `ports` fit `router`, so that they can be installed there.
    pub fn takes_coding(&self, router: RouterId, ports: &[PortCoding]) -> bool {
        let shape = |port: &PortCoding| (port.spans.len(), port.ends.len());
        self.routers.get(router.index()).is_some_and(|old| {
            ports.iter().map(shape).eq(old.ports.iter().map(|port| shape(&port.coding)))
                && ports.iter().all(|port| port.fits(ports.len()))
        })
    }

    fn fits(&self, routes: &Routes, ports: &[PortTable]) -> bool {
        routes.is_for(self.routers.len(), self.common.lanes.per_class())
            && routes.sets().iter().flatten().all(|choice| {
                choice.port.index() < ports.len()
                    && usize::from(choice.lane) < self.common.lanes.per_class()
            })
    }
}
