//! The counters of a fabric or a router as metrics, and the Prometheus endpoint that serves them.
//!
//! They go through the `metrics` facade. The endpoint has a recorder of its own for each scrape, so the global one is
//! left to a program that embeds xorfabric.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use metrics_exporter_prometheus::PrometheusBuilder;
use xorfabric_dataplane::{Counters, LinkMeters, Meters, PortStats, RouterStats};
use xorfabric_deploy::rpc::http;
use xorfabric_proto::faults::Health;

use crate::{Error, Registry};

/// How often a router or a persistent fabric publishes its counters to the global recorder.
const PUBLISH_EVERY: Duration = Duration::from_secs(1);

type Labels = Vec<(&'static str, String)>;

/// One sample. The facade's counters are whole numbers, so a total of seconds is published as a gauge.
enum Sample {
    Count(u64),
    Level(f64),
}

fn seconds(nanos: u64) -> Sample {
    Sample::Level(nanos as f64 / 1e9)
}

fn publish(name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, Sample)>) {
    let name = format!("xorfabric_{name}");
    for (index, (labels, sample)) in samples.into_iter().enumerate() {
        match sample {
            Sample::Count(_) if index == 0 => {
                metrics::describe_counter!(name.clone(), help.to_owned())
            }
            Sample::Level(_) if index == 0 => {
                metrics::describe_gauge!(name.clone(), help.to_owned())
            }
            _ => {}
        }
        match sample {
            Sample::Count(count) => metrics::counter!(name.clone(), &labels).absolute(count),
            Sample::Level(level) => metrics::gauge!(name.clone(), &labels).set(level),
        }
    }
}

fn publish_counters(common: &Labels, counters: &Counters) {
    let by_reason = |(reason, count): (&str, u64)| {
        ([&common[..], &[("reason", reason.into())]].concat(), Sample::Count(count))
    };
    publish("drops_total", "Frames that went no further.", counters.drops.iter().map(by_reason));
    for (name, count) in serde_json::json!(counters).as_object().into_iter().flatten() {
        let sample = count.as_u64().map(|count| (common.clone(), Sample::Count(count)));
        publish(&format!("{name}_total"), &format!("What results call fabric.{name}."), sample);
    }
}

/// Publishes the `meters` of a fabric to the current recorder, each with these `common` labels.
pub(crate) fn publish_fabric(common: Labels, meters: &Meters) {
    publish_counters(&common, &meters.counters);
    let of_links = |name, help, sample: fn(&LinkMeters) -> Option<Sample>| {
        let labels = |link: &LinkMeters| {
            [&common[..], &[("from", link.from.to_string()), ("to", link.to.to_string())]].concat()
        };
        publish(
            name,
            help,
            meters.links.iter().filter_map(|link| Some((labels(link), sample(link)?))),
        );
    };
    of_links("link_up", "Whether the sender holds that the link works.", |link| {
        Some(Sample::Level((link.health == Health::Up).into()))
    });
    of_links("link_packets_total", "Frames with a packet.", |link| {
        Some(Sample::Count(link.packets))
    });
    of_links("link_bytes_total", "The bytes of frames with a packet.", |link| {
        Some(Sample::Count(link.bytes))
    });
    of_links("link_busy_seconds_total", "The time for which a paced link has sent.", |link| {
        link.busy_ns.map(seconds)
    });
    of_links("link_paused_seconds_total", "The time for which any lane was blocked.", |link| {
        Some(seconds(link.paused_ns))
    });
    of_links("link_queue_bytes", "What waits for the link.", |link| {
        Some(Sample::Level(link.queue_bytes as f64))
    });
    of_links("link_groups_total", "The groups that coding has started on the link.", |link| {
        Some(Sample::Count(link.groups))
    });
    of_links(
        "link_recovery_packets_total",
        "The packets that took it as a decoding path.",
        |link| Some(Sample::Count(link.recovery_packets)),
    );
}

/// Publishes the `stats` of a router whose ports have these `interfaces` to the current recorder.
pub(crate) fn publish_router(interfaces: &[String], stats: &RouterStats) {
    publish_counters(&Vec::new(), &stats.counters);
    let of_ports = |name, help, sample: fn(&PortStats) -> Sample| {
        let ports = interfaces.iter().zip(&stats.ports);
        publish(
            name,
            help,
            ports.map(|(name, port)| (vec![("interface", name.clone())], sample(port))),
        );
    };
    of_ports("port_received_frames_total", "Frames that have come.", |port| {
        Sample::Count(port.received)
    });
    of_ports("port_packets_total", "Frames with a packet that have left.", |port| {
        Sample::Count(port.packets)
    });
    of_ports("port_bytes_total", "The bytes of those.", |port| Sample::Count(port.bytes));
    of_ports("port_paused_seconds_total", "The time for which any lane was paused.", |port| {
        seconds(port.paused_ns)
    });
}

/// Returns what `publish` publishes, in Prometheus's text format. A total of seconds is typed as a counter.
fn render(publish: impl FnOnce() -> io::Result<()>) -> io::Result<String> {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, publish)?;
    Ok(recorder.handle().render().replace("_total gauge\n", "_total counter\n"))
}

/// Returns the address that the value of `--metrics` means. A port alone is on loopback.
pub(crate) fn address(text: &str) -> Result<SocketAddr, Error> {
    let port = text.trim_start_matches("localhost").trim_start_matches(':').parse::<u16>();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse()).map_err(|_| {
        let remedy =
            "give a port such as 9464, which is on loopback, or an address such as 192.0.2.1:9464";
        Error::bad_input(format!("--metrics: `{text}` is no address"), remedy)
    })
}

/// Exports what `publish` publishes, for as long as the process lives: to the global recorder if the `registry` asks
/// for that, and at `/metrics` of an `address` if there is one. Returns that address, with its port filled in.
pub(crate) fn export(
    registry: &Registry,
    address: Option<SocketAddr>,
    publish: impl Fn() -> io::Result<()> + Send + Sync + 'static,
) -> Result<Option<SocketAddr>, Error> {
    let publish = Arc::new(publish);
    if registry.publishes_metrics {
        let publish = publish.clone();
        std::thread::Builder::new().name("metrics".into()).spawn(move || {
            loop {
                // An agent has no counters while it is in no fabric.
                let _ = publish();
                std::thread::sleep(PUBLISH_EVERY);
            }
        })?;
    }
    let Some(address) = address else { return Ok(None) };
    let listener = TcpListener::bind(address)
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
    let listener = listener.map_err(|error| {
        Error::during(format!("serve metrics at {address}"))(error)
            .remedy("give `--metrics` another port, or 0 for any")
    })?;
    let (address, runtime) = (listener.local_addr()?, http::runtime()?);
    if !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach {address} can read the metrics");
    }
    let scrape = async move || match render(&*publish) {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
    };
    let api = axum::Router::new().route("/metrics", axum::routing::get(scrape));
    let serving = async { axum::serve(tokio::net::TcpListener::from_std(listener)?, api).await };
    std::thread::Builder::new().name("metrics".into()).spawn(move || {
        runtime
            .block_on(serving)
            .unwrap_or_else(|error| tracing::warn!("metrics are no longer served: {error}"));
    })?;
    tracing::info!("metrics are at http://{address}/metrics");
    Ok(Some(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_end_its_label_and_seconds_are_a_counter() {
        let stats = RouterStats {
            ports: vec![PortStats { paused_ns: 1_500_000, ..Default::default() }],
            ..Default::default()
        };
        let text = render(|| {
            publish_router(&["a\"} 1\nb\\".into()], &stats);
            Ok(())
        })
        .unwrap();
        assert!(
            text.contains(r#"xorfabric_port_paused_seconds_total{interface="a\"} 1\nb\\"} 0.0015"#),
            "{text}"
        );
        assert!(text.contains("# TYPE xorfabric_port_paused_seconds_total counter\n"), "{text}");
    }

    #[test]
    fn only_an_address_leaves_loopback() {
        let read = |text| address(text).map(|address| address.to_string()).ok();
        assert_eq!(
            ["9464", ":9464", "localhost:9464"].map(read),
            [(); 3].map(|()| Some("127.0.0.1:9464".into()))
        );
        assert_eq!(
            [read("0.0.0.0:1"), read("any"), read("70000")],
            [Some("0.0.0.0:1".into()), None, None]
        );
    }
}
