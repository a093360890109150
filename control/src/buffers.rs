//! How large buffers are: the thresholds of ports that have their own, PFC headroom, and the decoders' share.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use xorfabric_proto::congestion::{Buffers, Pooling};
use xorfabric_proto::settings::{FlowControl, FlowControlKind, Settings, Sharing};
use xorfabric_proto::table::{Common, Link, PortTable, Tables};
use xorfabric_proto::{Bytes, Invalid, Lane, Rate, Time};

use crate::usual::{Usual, if_uniform};

pub(crate) const DEFAULT_BUFFER: Bytes = Bytes::new(256_000);
/// The default alpha of dynamic thresholds. With it, a lone lane takes two thirds of a pool.
const DEFAULT_ALPHA: f64 = 2.0;
const ALPHAS: std::ops::RangeInclusive<f64> = 0.01..=64.0;
/// Under trimming, a port holds one BDP of the fabric, and at least this many frames.
const LEAST_TRIMMING_FRAMES: u64 = 8;
/// The most credit that a lane may have. Credit counters have 32 bits, and must be compared across wrap-around.
const MOST_CREDIT: Bytes = Bytes::new(1_000_000_000);

pub(crate) fn has_credits(common: &Common) -> bool {
    common.flow_control == FlowControlKind::Credit && !common.lossless.is_empty()
}

/// Gives each port of a fabric buffers of its own, and returns those of a `usual` link between routers.
pub(crate) fn set_fabric_thresholds(
    settings: &mut FlowControl,
    tables: &mut Tables,
    usual: &Usual,
    warnings: &mut Vec<String>,
) -> Result<Buffers, Invalid> {
    if settings.switch_buffer.take().is_some() {
        warnings.push("flow_control.switch_buffer has no effect: `buffer`, `xoff`, `xon` and credits give each port its own".into());
    }
    let (common, lanes) = (&tables.common, tables.common.lanes.data());
    if settings.buffer.is_some() && settings.xoff.is_some() && common.lossless == lanes {
        warnings.push("flow_control.buffer has no effect: every class is lossless, and `xoff` sets the threshold".into());
    }
    if has_credits(common) && settings.xoff.is_none() && settings.xon.take().is_some() {
        warnings.push("flow_control.xon has no effect under credits".into());
    }
    let is_fixed = settings.xoff.or(settings.xon).is_some();
    if is_fixed && settings.sharing == Some(Sharing::Dynamic) {
        warnings.push(
            "flow_control.sharing is `static`, since `xoff` or `xon` fixes the thresholds".into(),
        );
    }
    // A lane that resumes at half its share must not run dry before its sender learns of the resume.
    let common = common.clone();
    let packet = Bytes::new(common.host_mtu as u64);
    let enough = |link: &Link| {
        if common.flow_control == FlowControlKind::Trim {
            let frame = common.usual_frame() as u64;
            let frames = usual.bdp_of(link).get().div_ceil(frame);
            return Bytes::new(frames.max(LEAST_TRIMMING_FRAMES) * frame);
        }
        // Under credits, each end of a link takes it that the other has as much room as itself.
        let outward = if has_credits(&common) { bdp(link) } else { Bytes::default() };
        ((bdp(&link.reversed()).max(outward) + packet * 2) * 2 * lanes.iter().count() as u64)
            .max(DEFAULT_BUFFER)
    };
    let mut by_size = BTreeMap::new();
    for port in tables.ports_mut() {
        port.buffers = match by_size.entry(enough(&port.link)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut resolved = settings.clone();
                let buffers = thresholds(&mut resolved, &common, *place.key())?;
                place.insert((resolved, buffers))
            }
        }
        .1;
    }
    let of_usual = thresholds(&mut settings.clone(), &common, enough(&usual.router_link))?;
    let all = || by_size.values().map(|(resolved, _)| resolved);
    settings.buffer = if_uniform(all().map(|own| own.buffer)).flatten();
    settings.sharing = if_uniform(all().map(|own| own.sharing)).flatten();
    settings.reserve = if_uniform(all().map(|own| own.reserve)).flatten();
    settings.alpha = if_uniform(all().map(|own| own.alpha)).flatten();
    settings.xoff = if_uniform(all().map(|own| own.xoff)).flatten();
    settings.xon = if_uniform(all().map(|own| own.xon)).flatten();
    Ok(of_usual)
}

/// Fills in `settings` for one port, and returns the port's buffers. A `buffer` that is not given is `enough`.
pub(crate) fn thresholds(
    settings: &mut FlowControl,
    common: &Common,
    enough: Bytes,
) -> Result<Buffers, Invalid> {
    let frame = Bytes::new(common.usual_frame() as u64);
    let lanes = common.lanes.data().iter().count() as u64;
    let buffer = *settings.buffer.get_or_insert(enough);
    if buffer < frame {
        let cause = format!("{buffer} cannot hold one frame");
        return Err(Invalid::new("flow_control.buffer", cause, format!("give at least {frame}")));
    }

    let is_fixed = settings.xoff.or(settings.xon).is_some();
    let sharing = settings.sharing.or(Some(Sharing::Dynamic)).filter(|_| !is_fixed);
    let is_dynamic =
        *settings.sharing.insert(sharing.unwrap_or(Sharing::Static)) == Sharing::Dynamic;
    let pooling = pooling(settings, common, buffer / lanes)?.filter(|_| is_dynamic);
    let lone = |pooling: Pooling| Bytes::new(pooling.ceiling(Lane::default(), |_| 0));
    let xoff = settings.xoff.or(pooling.map(lone)).unwrap_or(buffer / lanes);
    let xon = settings.xon.unwrap_or(xoff / 2);
    if !is_dynamic {
        (settings.xoff, settings.xon) = (Some(xoff), Some(xon));
    }
    if xoff.get() == 0 {
        let remedy = "give a few frames or more, such as \"96kB\"";
        return Err(Invalid::new("flow_control.xoff", "it cannot be 0", remedy));
    }
    if xon >= xoff {
        let cause = format!("xon ({xon}) must be below xoff ({xoff})");
        return Err(Invalid::new("flow_control.xon", cause, "lower xon, or raise xoff"));
    }
    let least = pooling.map_or(xoff, |pooling| pooling.reserve);
    if has_credits(common) && (least < frame || xoff > MOST_CREDIT) {
        let (key, each) =
            if is_dynamic || xoff == buffer / lanes { ("buffer", lanes) } else { ("xoff", 1) };
        let cause =
            format!("a lane would have credit for {}", if least < frame { least } else { xoff });
        let remedy =
            format!("give {} to {}", frame * each, MOST_CREDIT * if is_dynamic { 1 } else { each });
        return Err(Invalid::new(format!("flow_control.{key}"), cause, remedy));
    }
    Ok(Buffers { buffer, xoff, xon, pooling, dynamic: None })
}

/// Under trimming, gives each router port a queue for headers: of the `written` size, or twice that for data.
pub(crate) fn set_header_buffers(
    written: Option<Bytes>,
    tables: &mut Tables,
) -> Result<(), Invalid> {
    let frame = Bytes::new(tables.common.usual_frame() as u64);
    if let Some(size) = written.filter(|&size| size < frame) {
        let cause = format!("{size} cannot hold one frame");
        return Err(Invalid::new(
            "flow_control.header_buffer",
            cause,
            format!("give at least {frame}"),
        ));
    }
    if tables.common.flow_control == FlowControlKind::Trim {
        for port in tables.routers.iter_mut().flat_map(|router| &mut router.ports) {
            port.header_buffer = written.unwrap_or(port.buffers.buffer * 2);
        }
    }
    Ok(())
}

/// Refuses a `reserve` or an `alpha` that no buffer can have.
pub(crate) fn check_sharing(settings: &FlowControl, common: &Common) -> Result<(), Invalid> {
    if settings.reserve == Some(Bytes::default()) {
        let remedy = format!("give at least a frame, {}", Bytes::new(common.usual_frame() as u64));
        return Err(Invalid::new("flow_control.reserve", "it cannot be 0", remedy));
    }
    if let Some(alpha) = settings.alpha.filter(|alpha| !ALPHAS.contains(alpha)) {
        let remedy = format!("give {} to {}", ALPHAS.start(), ALPHAS.end());
        return Err(Invalid::new("flow_control.alpha", format!("it cannot be {alpha}"), remedy));
    }
    Ok(())
}

/// Returns how the lossless lanes share a pool, if each contributes an equal `part` of the buffer. Returns `None` if
/// sharing is static or fewer than two lanes are lossless.
fn pooling(
    settings: &mut FlowControl,
    common: &Common,
    part: Bytes,
) -> Result<Option<Pooling>, Invalid> {
    check_sharing(settings, common)?;
    let (frame, lanes) = (Bytes::new(common.usual_frame() as u64), common.lossless);
    let count = lanes.iter().count() as u64;
    if count < 2 || settings.sharing != Some(Sharing::Dynamic) {
        return Ok(None);
    }
    let (least, usual) = (frame.min(part), (part / 4).max(frame * 2).min(part));
    let (reserve, alpha) =
        (*settings.reserve.get_or_insert(usual), *settings.alpha.get_or_insert(DEFAULT_ALPHA));
    if !(least..=part).contains(&reserve) {
        let remedy = format!("give from a frame to a lane's part of `buffer`: {least} to {part}");
        return Err(Invalid::new(
            "flow_control.reserve",
            format!("it cannot be {reserve}"),
            remedy,
        ));
    }
    let pool = Bytes::new(part.get() - reserve.get()) * count;
    Ok(Some(Pooling { lanes, reserve, pool, share: (alpha / (1.0 + alpha) * 65_536.0) as u16 }))
}

/// Returns the BDP of `link` in bytes, from its round-trip delay, or 0 if its rate is unlimited.
pub(crate) fn bdp(link: &Link) -> Bytes {
    if link.rate == Rate::UNLIMITED {
        return Bytes::default();
    }
    link.rate.bytes_in(link.two_way_delay())
}

/// Refuses a link whose jitter could let a pause run out before its refresh arrives.
pub(crate) fn check_jitter(settings: &Settings, tables: &Tables) -> Result<(), Invalid> {
    let links = settings.topology.link.iter().enumerate();
    let pauses = !tables.common.lossless.is_empty() && !has_credits(&tables.common);
    for (index, entry) in links.filter(|_| pauses) {
        let most = Link::new(0, entry.rate.unwrap_or(Rate::UNLIMITED), Time::ZERO)
            .pause_time(u16::MAX / 8 * 7);
        if entry.jitter > most {
            let cause =
                format!("at this rate no pause lasts long enough to ride out {}", entry.jitter);
            let remedy = format!("keep it within {most}, or set `flow_control.kind = \"none\"`");
            return Err(Invalid::new(format!("topology.link[{index}].jitter"), cause, remedy));
        }
    }
    Ok(())
}

/// Sets each router port's headroom, which is the `written` one if there is any, and what its decoder may hold. The
/// spans must be in place.
pub(crate) fn set_headroom(
    written: Option<Bytes>,
    tables: &mut Tables,
    warnings: &mut Vec<String>,
) {
    let written =
        written.filter(|_| !has_credits(&tables.common) && !tables.common.lossless.is_empty());
    let mut needed = Bytes::default();
    let ports = tables.nodes().flat_map(|(node, ports)| ports.iter().map(move |p| (node, p.peer)));
    let delays: Vec<_> = ports.map(|(node, peer)| tables.handover_delay(node, peer)).collect();
    let common = &tables.common;
    for (port, delay) in tables.routers.iter_mut().flat_map(|router| &mut router.ports).zip(delays)
    {
        let rooms = port.coding.ends.iter().fold(Bytes::default(), |sum, end| sum + end.room);
        // With credits, all that is in flight has its room already, but for the INT of a detour.
        let detour = Bytes::new((common.detour_room * common.burst(port)) as u64);
        let (reserved, beyond) = match has_credits(common) {
            true => (port.buffers.xoff, detour),
            false if port.peer.host().is_some() => {
                (Bytes::default(), in_flight(common, port, delay))
            }
            false => (
                Bytes::default(),
                in_flight(common, port, delay) + stall_headroom(common, &port.link.reversed()),
            ),
        };
        needed = needed.max(beyond);
        let beyond = written.unwrap_or(beyond);
        port.headroom = beyond;
        if let Some(coding) = common.coding.filter(|_| !port.coding.ends.is_empty()) {
            port.decoder_allowance = port.link.top_rate(common.max_frame()).bytes_in(coding.budget);
            // Each frame that is in flight may bring a whole group with it, and the decoder may
            // release all that it has not yet charged.
            let group = if rooms.get() > 0 { coding.group as u64 } else { 1 };
            port.headroom =
                beyond * group + reserved * (group - 1) + rooms + port.decoder_allowance;
            port.decoder_reserve = (port.buffers.xoff + port.headroom)
                .max(port.buffers.buffer + port.decoder_allowance);
        }
    }
    if let Some(written) = written.filter(|&written| written < needed) {
        warnings.push(format!("flow_control.headroom is {written}, but a link needs {needed}, so lossless classes may drop packets"));
    }
}

/// Returns the extra bytes that may arrive over `link` in multi-process mode: a full ring, and what
/// each end replays after a stall.
fn stall_headroom(common: &Common, link: &Link) -> Bytes {
    common.ring.zip(common.live).map_or(Bytes::default(), |(ring, lag)| {
        Bytes::new((ring * common.max_frame()) as u64)
            + link.nominal_rate().bytes_in(lag.catch_up * 2)
    })
}

/// Returns the most bytes that can arrive on a lane after it crosses `xoff`.
fn in_flight(common: &Common, port: &PortTable, handover_delay: Time) -> Bytes {
    let link = port.link.reversed();
    let frame = common.max_frame();
    // A node counts in whole nanoseconds, which adds up to one each way.
    let base_rtt = link.two_way_delay() + (handover_delay + Time::nanos(1)) * 2;
    // The frame that crossed the threshold; the one that the pause waits behind; the pause and the
    // other control frames, which take less than one more; and the one that the sender has begun.
    // The fifth covers control frames where the MTU is tiny. Each may be a burst.
    // Three of them go the other way, so more arrives meanwhile if that way is slower.
    let slowness = link.rate.as_bps().div_ceil(port.link.rate.as_bps());
    let frames = Bytes::new((frame * common.burst(port)) as u64) * (2 + 3 * slowness);
    link.top_rate(frame).bytes_in(base_rtt) + frames
}

/// Returns the bytes that the lossless lanes of one port may hold together, without their headroom.
pub(crate) fn shared(common: &Common, port: &PortTable) -> Bytes {
    let lanes = common.lossless.iter().count() as u64;
    let Buffers { xoff, pooling, .. } = port.buffers;
    pooling.map_or(xoff * lanes, |pooling| pooling.reserve * lanes + pooling.pool)
}

/// Returns the most bytes of frames that all routers together can hold.
pub(crate) fn total(tables: &Tables) -> Bytes {
    let common = &tables.common;
    let lossless = common.lossless.iter().count() as u64;
    let lossy = common.lanes.data().without(common.lossless).iter().count() as u64;
    let pools = tables
        .routers
        .iter()
        .filter_map(|router| router.buffer)
        .fold(Bytes::default(), |sum, pool| sum + pool);
    tables.routers.iter().flat_map(|router| &router.ports).fold(pools, |sum, port| {
        let own = match port.buffers.dynamic {
            Some(dynamic) => dynamic.reserve * (lossless + lossy.min(1)),
            None => shared(common, port) + port.buffers.buffer * lossy.min(1),
        };
        sum + own
            + port.header_buffer
            + port.headroom * lossless
            + port.decoder_reserve * lossy
            + port.coding.recovery_reserve
    })
}
