//! The buffer that all ports of a router share. Its defaults are those of HPCC's simulator.

use std::cell::Cell;

use xorfabric_proto::congestion::{Buffers, DynamicThreshold};
use xorfabric_proto::settings::{FlowControl, FlowControlKind, Sharing};
use xorfabric_proto::table::{Link, Tables};
use xorfabric_proto::{Bytes, Invalid};

use crate::buffers;
use crate::usual::{Usual, if_uniform};

/// The size of the buffer where a host's link carries `USUAL_UNIT` bytes in a microsecond, as at 100 Gbit/s.
const USUAL_SIZE: u64 = 32 << 20;
const USUAL_UNIT: u64 = 12_500;
const LARGEST: Bytes = Bytes::new(1 << 40);
/// The alpha of a port that is no faster than a host's. It grows with the rate, up to 1.
const USUAL_ALPHA: f64 = 0.125;
const USUAL_RESERVE: Bytes = Bytes::new(4096);
const RESUME_OFFSET: Bytes = Bytes::new(3072);

/// Returns whether routers share their buffer among their ports, which they do unless a key, credits or
/// trimming give each port its own.
pub(crate) fn is_chosen(settings: &FlowControl, tables: &Tables) -> bool {
    settings.buffer.or(settings.xoff).or(settings.xon).is_none()
        && !buffers::has_credits(&tables.common)
        && (settings.kind != FlowControlKind::Trim || settings.switch_buffer.is_some())
}

/// Sets the buffer of each router and the thresholds of each port. Returns those of a `usual` link between routers.
pub(crate) fn set(
    settings: &mut FlowControl,
    tables: &mut Tables,
    usual: &Usual,
    warnings: &mut Vec<String>,
) -> Result<Buffers, Invalid> {
    buffers::check_sharing(settings, &tables.common)?;
    let frame = Bytes::new(tables.common.usual_frame() as u64);
    let lossless = tables.common.lossless.iter().count() as u64;
    let lanes = tables.common.lanes.data().iter().count() as u64;
    let most_ports =
        tables.routers.iter().map(|router| router.ports.len() as u64).fold(1, u64::max);
    let is_static = *settings.sharing.get_or_insert(Sharing::Dynamic) == Sharing::Static;

    // The reserves take at most half of the buffer.
    let reserves = most_ports * lossless.max(1) * 2;
    let default = Bytes::new(usual.unit_bytes().get() * USUAL_SIZE / USUAL_UNIT);
    let default = default.max(settings.reserve.unwrap_or(frame) * reserves);
    let size = settings.switch_buffer.unwrap_or(default.min(LARGEST));
    let least = if is_static { frame * most_ports * lanes } else { frame * 2 };
    if !(least..=LARGEST).contains(&size) {
        let remedy = format!("give {least} to {LARGEST}, or leave it out for {default}");
        return Err(Invalid::new(
            "flow_control.switch_buffer",
            format!("it cannot be {size}"),
            remedy,
        ));
    }
    let reserve = settings.reserve.unwrap_or(USUAL_RESERVE.max(frame * 2).min(size / reserves));
    if reserve > size / reserves {
        let cause =
            format!("the lanes of {most_ports} ports would reserve over half of `switch_buffer`");
        return Err(Invalid::new(
            "flow_control.reserve",
            cause,
            format!("give at most {}", size / reserves),
        ));
    }

    let written_alpha = settings.alpha;
    let is_default = settings.switch_buffer.or(settings.reserve).is_none();
    let most_lacking = Cell::new(0);
    let host_rate = usual.scale_link().rate.as_bps() as f64;
    let pool_of = |ports: u64| Bytes::new(size.get() - reserve.get() * lossless * ports);
    // The lanes of one class divide its share. A host's port gets no more, or its packets would crowd out those in transit.
    let lanes_per_class = tables.common.lanes.per_class() as f64;
    let of_link = |link: &Link, ports: u64| {
        if is_static {
            let xoff = size / (ports * lanes);
            return Buffers {
                buffer: size / ports,
                xoff,
                xon: xoff / 2,
                pooling: None,
                dynamic: None,
            };
        }
        let speedup = link.nominal_rate().as_bps() as f64 / host_rate;

        let alpha = written_alpha
            .unwrap_or((USUAL_ALPHA * speedup).clamp(USUAL_ALPHA, 1.0) / lanes_per_class);
        let alone = Bytes::new((pool_of(ports).get() as f64 * alpha / (1.0 + alpha)) as u64);
        // A long link would run dry after each resume. By default it gets what it lacks for that as its own.
        let lacking = (buffers::bdp(link) * 2).get().saturating_sub(alone.get());
        most_lacking.set(most_lacking.get().max(lacking.saturating_sub(reserve.get())));
        let reserve = reserve.max(Bytes::new(if is_default { lacking } else { 0 }));
        let xoff = (reserve + alone).max(Bytes::new(1));
        let dynamic = DynamicThreshold::new(reserve, alpha, RESUME_OFFSET);
        let xon = Bytes::new(dynamic.xon(xoff.get()).min(xoff.get() - 1));
        Buffers { buffer: xoff.max(frame), xoff, xon, pooling: None, dynamic: Some(dynamic) }
    };
    for router in &mut tables.routers {
        let ports = (router.ports.len() as u64).max(1);
        router.buffer = Some(pool_of(ports)).filter(|_| !is_static);
        for port in &mut router.ports {
            // A port is charged for what arrives on it.
            port.buffers = of_link(&port.link.reversed(), ports);
        }
    }
    for port in &mut tables.adapters {
        port.buffers = tables.routers[port.peer.position(0)].ports[port.peer_port.index()].buffers;
    }

    let lacking = Bytes::new(most_lacking.get());
    if lacking.get() > 0 && is_default {
        // Routers then have buffers of different sizes, which these keys cannot describe.
        return Ok(of_link(&usual.router_link, most_ports));
    } else if lacking.get() > 0 && lossless > 0 {
        warnings.push(format!(
            "a lane's threshold is {lacking} short of two BDPs of its link, which may idle after a pause; raise flow_control.switch_buffer"
        ));
    }
    settings.switch_buffer = Some(size);
    if !is_static {
        let alphas = tables.ports().filter_map(|port| Some(port.buffers.dynamic?.alpha()));
        settings.alpha = written_alpha.or(if_uniform(alphas));
        settings.reserve =
            settings.reserve.or(Some(reserve).filter(|&own| lossless > 0 && own >= frame));
    }
    Ok(of_link(&usual.router_link, most_ports))
}
