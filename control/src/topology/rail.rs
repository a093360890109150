//! The rail-optimised topology of GPU clusters. Each server has an adapter on each rail, and each rail has its own
//! leaves, all of which are joined to every spine. Leaves are numbered first, group by group and then rail by rail.

use xorfabric_proto::{HostId, Invalid, RouterId};

use super::{MAX_HOSTS, MAX_PORTS, Settings, Shape, at_least_one, within_limit};

pub(super) fn shape(settings: &mut Settings) -> Result<Shape, Invalid> {
    let servers = at_least_one("servers", settings.servers)?;
    let rails = at_least_one("rails", settings.rails)?;
    within_limit("servers", servers.saturating_mul(rails), MAX_HOSTS, "adapters")?;
    let per_leaf = *settings.hosts_per_router.get_or_insert(servers);
    let groups = servers.div_ceil(at_least_one("hosts_per_router", Some(per_leaf))?);
    let spines = match settings.spines {
        Some(0) if groups == 1 => 0,
        spines => at_least_one("spines", spines)?,
    };
    let leaves = groups * rails;
    within_limit("rails", leaves, MAX_PORTS, "leaves")?;
    within_limit("spines", spines, MAX_PORTS - 1, "uplinks on a leaf")?;
    if per_leaf.min(servers) + spines > MAX_PORTS {
        let cause = format!("this makes more than the limit of {MAX_PORTS} ports on a leaf");
        let remedy = "give each leaf fewer servers, by `hosts_per_router`";
        return Err(Invalid::new("topology.servers", cause, remedy));
    }

    let mut shape = Shape { routers: leaves + spines, hosts: servers * rails, ..Shape::default() };
    for rail in 0..rails {
        for server in 0..servers {
            let leaf = RouterId::new(server / per_leaf * rails + rail).into();
            let adapter = HostId::new(rail * servers + server);
            if rail > 0 {
                shape.further.0.insert((HostId::new(server).into(), leaf), adapter);
            }
            shape.links.push([adapter.into(), leaf]);
        }
    }
    for leaf in 0..leaves {
        (0..spines).for_each(|spine| shape.join(leaf, leaves + spine));
    }
    shape.hosts_per_pod = Some(per_leaf).filter(|&each| servers.is_multiple_of(each));
    Ok(shape)
}
