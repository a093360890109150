//! The Dragonfly of Kim, Dally, Scott and Abts (2008), at its full size: the routers of a group are
//! all joined, and each pair of groups by one global link.

use xorfabric_proto::{Invalid, RouterId};

use super::{MAX_PORTS, Settings, Shape, at_least_one, within_limit};

/// The groups of a Dragonfly. Router `size * g + i` is the i-th of group g.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    size: usize,
    global_links: usize,
}

impl Groups {
    fn count(self) -> usize {
        self.size * self.global_links + 1
    }

    pub(crate) fn of(self, router: RouterId) -> usize {
        router.index() / self.size
    }

    /// Returns the router of group `from` that has the link to group `to`. A group's links lead to the
    /// following groups in turn.
    pub(crate) fn gateway(self, from: usize, to: usize) -> RouterId {
        let link = (to + self.count() - from - 1) % self.count();
        RouterId::new(from * self.size + link / self.global_links)
    }
}

pub(super) fn shape(settings: &mut Settings) -> Result<Shape, Invalid> {
    let size = at_least_one("routers_per_group", settings.routers_per_group)?;
    let global_links = at_least_one("global_links", settings.global_links)?;
    within_limit("routers_per_group", size, MAX_PORTS, "ports on a router")?;
    within_limit("global_links", global_links, MAX_PORTS - size, "global links on a router")?;
    let groups = Groups { size, global_links };
    let routers = groups.count() * size;
    let mut shape =
        Shape::with_hosts(settings, "routers_per_group", (routers, routers), global_links)?;
    for router in 0..routers {
        (router + 1..(router / size + 1) * size).for_each(|other| shape.join(router, other));
    }
    for a in 0..groups.count() {
        for b in a + 1..groups.count() {
            shape.join(groups.gateway(a, b).index(), groups.gateway(b, a).index());
        }
    }
    (shape.groups, shape.hosts_per_pod) = (Some(groups), Some(shape.hosts / groups.count()));
    Ok(shape)
}
