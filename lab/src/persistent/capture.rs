//! `capture` on a persistent fabric. The engine's process streams the pcapng to the command.

use std::io;
use std::path::Path;

use http_body_util::BodyExt;
use xorfabric_deploy::rpc::http;

use super::state::State;
use crate::Error;
use crate::Registry;
use crate::pcap::{Sink, find_port};

/// Writes the frames at `place` (`NODE:INTERFACE`) of the fabric `name` to `file`, or to standard
/// output for `-`. It ends after `count` frames, on Ctrl-C, or when the fabric goes down.
pub fn capture(
    registry: &Registry,
    name: &str,
    place: &str,
    file: &Path,
    count: Option<u64>,
) -> Result<(), Error> {
    let state = State::open(name)?;
    let (node, port) = find_port(&state.case(registry)?.plan, place)?;
    let (stream, mut sink) = (state.connect_to_engine()?, Sink::open(file, count)?);
    let copied = http::runtime()?.block_on(async {
        let mut stop = std::pin::pin!(http::termination()?);
        let mut body = http::get(stream, &format!("/v1/capture/{node}/{}", port.index())).await?;
        tracing::info!("capturing on {place}");
        while !sink.is_full() {
            let chunk = tokio::select! { chunk = body.frame() => chunk, () = &mut stop => None };
            let Some(Ok(chunk)) = chunk else { break };
            sink.write(chunk.data_ref().map_or(&[][..], |data| data))?;
            sink.out.flush()?;
        }
        io::Result::Ok(())
    });
    sink.close(copied)
}
