//! `trace`: the next packets that match a filter, hop by hop.

use http_body_util::BodyExt;
use xorfabric_dataplane::Filter;
use xorfabric_deploy::rpc::http;
use xorfabric_proto::wire::ip;
use xorfabric_proto::{Invalid, NodeId, Time};

use super::state::State;
use crate::api::{TRACE, TraceRequest};
use crate::journey::Trace;
use crate::{Error, Registry, print, print_json};

const ICMP: [u8; 2] = [1, 58];

/// The flags of `trace`. A packet must match all that are given.
#[derive(Clone, Debug, Default)]
pub struct TraceOptions {
    /// The name of the packet's source.
    pub from: Option<String>,
    /// The name of the packet's destination.
    pub to: Option<String>,
    /// `tcp`, `udp`, `icmp`, or a protocol's number.
    pub protocol: Option<String>,
    /// The packet's source or destination port.
    pub port: Option<u16>,
    /// The packet's traffic class.
    pub class: Option<u8>,
    /// How many packets to show.
    pub count: usize,
    /// How long to wait for the packets, such as `10s`. Without it, the wait lasts until Ctrl-C.
    pub timeout: Option<String>,
    /// Print one JSON document at the end.
    pub json: bool,
}

/// Shows the next packets that enter the fabric `name` and match the `options`. It fails if none comes in time.
pub fn trace(registry: &Registry, name: &str, options: &TraceOptions) -> Result<(), Error> {
    let state = State::open(name)?;
    let plan = state.case(registry)?.plan;
    let find = |flag, name: &Option<String>| {
        name.as_ref().map(|name| plan.find_node(flag, name)).transpose().map_err(Error::from_flag)
    };
    let protocols = match options.protocol.as_deref() {
        None => Vec::new(),
        Some("tcp") => vec![ip::TCP],
        Some("udp") => vec![ip::UDP],
        Some("icmp") => ICMP.into(),
        Some(other) => vec![other.parse().map_err(|_| {
            Error::from_flag(Invalid::unknown(
                "--protocol",
                "protocol",
                other,
                &["tcp", "udp", "icmp", "47"],
            ))
        })?],
    };
    let (from, to) = (find("--from", &options.from)?, find("--to", &options.to)?);
    if let Some(router) = from.and_then(NodeId::router) {
        return Err(Error::bad_input(
            format!("--from: {router} is no host"),
            "only what hosts send is traced",
        ));
    }
    let filter = Filter { from, to, protocols, port: options.port, class: options.class };
    let request = TraceRequest { filter, count: options.count };
    let timeout = options.timeout.as_deref().map_or(Ok(Time::LONGEST), str::parse);
    let timeout = timeout.map_err(|cause| {
        Error::bad_input(format!("--timeout: {cause}"), "give a time such as 10s")
    })?;

    let (stream, mut stories) = (state.connect_to_engine()?, Vec::new());
    http::runtime()?.block_on(async {
        let mut stop = std::pin::pin!(tokio::time::timeout(timeout.into(), http::termination()?));
        let mut body = http::post(stream, TRACE, &request).await.map_err(Error::during("trace"))?;
        tracing::info!("waiting for {} packet(s)", options.count);
        let mut unread = Vec::new();
        while let Some(Ok(chunk)) =
            tokio::select! { chunk = body.frame() => chunk, _ = &mut stop => None }
        {
            unread.extend_from_slice(chunk.data_ref().map_or(&[][..], |data| data));
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                let story: Trace = serde_json::from_slice(unread.drain(..=end).as_slice())
                    .map_err(Error::during("read a trace"))?;
                if !options.json {
                    print(format_args!("{}{story}", if stories.is_empty() { "" } else { "\n" }))?;
                }
                stories.push(story);
            }
        }
        Ok::<_, Error>(())
    })?;
    if options.json {
        print_json(&serde_json::json!({ "packets": stories }))?;
    }
    match stories.is_empty() {
        true => Err(Error::failed("no packet was traced")
            .remedy("send some while this runs, as by `xorfabric exec`")),
        false => Ok(()),
    }
}
