//! The engine's process of a fabric that `up` has started.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Instant;

use xorfabric_dataplane::machine_time;
use xorfabric_deploy::rpc::{daemon, http};
use xorfabric_deploy::{Carriers, named};
use xorfabric_proto::faults::Links;

use super::lifecycle::hear_from_up;
use super::state::State;
use crate::api::{READY, Service};
use crate::collector::Export;
use crate::{Error, Registry, fabric, metrics};

/// Runs the engine of the fabric that `up` is starting under `name`, until SIGINT or SIGTERM. It serves metrics at
/// `metrics_address`, if there is one.
pub fn serve_engine(
    registry: &Registry,
    name: &str,
    metrics_address: Option<SocketAddr>,
) -> Result<(), Error> {
    hear_from_up::<()>()?;
    let state = State::open(name)?;
    let listener =
        http::listen(&state.engine_socket()).map_err(Error::during("open the engine's socket"))?;
    let (tables, longest_path) = daemon::fetch_tables(&state.control_socket())
        .map_err(Error::during("install the tables"))?;
    let tables = Arc::new(tables);
    let namespaces = named::open(&state.manifest()?.namespaces)?;
    let scenario = state.source(registry)?.read()?;
    let daemon = daemon::remote(state.control_socket(), tables.clone());
    let deployment =
        fabric::start(tables.clone(), registry, &namespaces, &scenario.engine, daemon)?;
    Export::of(&scenario.telemetry, |every| Ok(deployment.fabric.lock()?.report(every)))?;
    let carriers = Carriers::watch(&namespaces, &tables)?;
    let service = Service::start(deployment, &scenario, tables, longest_path, Some(namespaces))?;

    let (labels, published) = (vec![("fabric", name.to_owned())], Arc::downgrade(&service));
    let publish = move || {
        let meters = published
            .upgrade()
            .ok_or(io::ErrorKind::NotConnected)?
            .deployment
            .fabric
            .lock()?
            .meters();
        metrics::publish_fabric(labels.clone(), &meters);
        Ok(())
    };
    if let Some(address) = metrics::export(registry, metrics_address, publish)? {
        service.metrics.get_or_init(|| address);
    }
    let watched = Arc::downgrade(&service);
    std::thread::Builder::new().name("carriers".into()).spawn(move || {
        follow_carriers(carriers, &watched)
            .unwrap_or_else(|error| tracing::warn!("carriers are no longer watched: {error}"));
    })?;
    service.deployment.fabric.change(|fabric| fabric.start_faults(machine_time(Instant::now())))?;

    Ok(http::runtime()?.block_on(async {
        let stop = http::termination()?;
        // This fails if `up` was killed, and so the engine ends by itself.
        writeln!(io::stdout(), "{READY}")?;
        http::serve(listener, service.api(), stop).await
    })?)
}

/// Tells the engine of each carrier that is lost or comes back, for as long as the `service` lives.
fn follow_carriers(mut carriers: Carriers, service: &Weak<Service>) -> io::Result<()> {
    let mut known = Links::new();
    loop {
        carriers.wait()?;
        let Some(service) = service.upgrade() else { return Ok(()) };
        let Some(namespaces) = &service.namespaces else { return Ok(()) };
        let Ok(lost) = carriers
            .lost(namespaces)
            .inspect_err(|error| tracing::warn!("cannot read a carrier: {error}"))
        else {
            continue;
        };
        for &link in known.symmetric_difference(&lost) {
            let [from, to] = link.ends();
            let has_carrier = !lost.contains(&link);
            tracing::debug!(%from, %to, has_carrier, "carrier changed");
            service.deployment.fabric.change(|fabric| fabric.set_carrier(link, has_carrier))?;
        }
        known = lost;
    }
}
