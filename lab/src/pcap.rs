//! The frames on one link, as pcapng: of a running fabric, or of a simulated run.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::SystemTime;

use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::ENHANCED_PACKET_BLOCK;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use xorfabric_control::Plan;
use xorfabric_dataplane::Capture;
use xorfabric_deploy::{HOST_INTERFACE, router_interface};
use xorfabric_proto::{NodeId, PortId, did_you_mean};

use crate::console::{Console, Interrupt};
use crate::run::sim;
use crate::{Error, Override, Source};

/// Encodes captured frames as pcapng blocks. A frame that follows a gap carries the number of missed frames.
pub(crate) struct Encoder {
    writer: PcapNgWriter<Vec<u8>>,
    reported: u64,
}

impl Encoder {
    pub(crate) fn new() -> io::Result<Self> {
        let mut writer = PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?;
        let mut interface = InterfaceDescriptionBlock::new(DataLink::ETHERNET, 0);
        interface.options.push(InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO));
        writer.write_pcapng_block(interface).map_err(io::Error::other)?;
        Ok(Self { writer, reported: 0 })
    }

    /// Returns the blocks of all frames that were captured since the last call.
    pub(crate) fn drain(&mut self, capture: &mut Capture) -> io::Result<Vec<u8>> {
        let (missed, mut written) = (capture.missed(), Ok(()));
        capture.drain(|time, frame| {
            let gap = missed - std::mem::replace(&mut self.reported, missed);
            let block = EnhancedPacketBlock {
                interface_id: 0,
                timestamp: time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
                original_len: frame.len() as u32,
                data: frame.into(),
                options: (gap > 0)
                    .then_some(EnhancedPacketOption::DropCount(gap))
                    .into_iter()
                    .collect(),
            };
            if let Err(error) = self.writer.write_pcapng_block(block) {
                written = Err(io::Error::other(error));
            }
        });
        written.map(|()| std::mem::take(self.writer.get_mut()))
    }
}

/// Opens `path` for a capture. It may be a pipe or a terminal, but a file is replaced only if it is
/// empty or an earlier capture.
fn create(path: &Path) -> Result<File, Error> {
    let is_replaceable = match path.metadata() {
        Ok(found) if found.is_file() => found.len() == 0 || is_capture(path).unwrap_or(false),
        Ok(found) => !found.file_type().is_block_device(),
        Err(_) => true,
    };
    if !is_replaceable {
        return Err(Error::bad_input(
            format!("{} exists, and is not a capture as xorfabric writes it", path.display()),
            "move it away, or give `-w` another file",
        ));
    }
    File::create(path).map_err(Error::during(format!("write {}", path.display())))
}

/// Returns whether the file at `path` has only the blocks and options that an [`Encoder`] writes. Other programs write
/// another header, and a comment on a frame is another option. The last block may be cut short, as after `kill -9`.
fn is_capture(path: &Path) -> io::Result<bool> {
    /// The bytes of an enhanced packet block without its frame and options.
    const BLOCK_OVERHEAD: u64 = 32;
    /// The bytes of the options if a block counts dropped frames.
    const DROP_COUNT_LEN: u64 = 16;
    const DROP_COUNT_CODE: u16 = 4;

    let mut reader = BufReader::new(File::open(path)?);
    let expected = Encoder::new()?.writer.into_inner();
    let mut block = vec![0; expected.len()];
    reader.read_exact(&mut block)?;
    if block != expected {
        return Ok(false);
    }
    while !reader.fill_buf()?.is_empty() {
        block.clear();
        reader.by_ref().take(BLOCK_OVERHEAD - 4).read_to_end(&mut block)?;
        if !block.starts_with(&ENHANCED_PACKET_BLOCK.to_ne_bytes()) {
            return Ok(false);
        }
        let &[_, block_len, _, _, _, frame_len, _] = block.as_chunks().0 else { break };
        let padded_len = u64::from(u32::from_ne_bytes(frame_len)).next_multiple_of(4);
        let options_len =
            u64::from(u32::from_ne_bytes(block_len)).wrapping_sub(BLOCK_OVERHEAD + padded_len);
        if ![0, DROP_COUNT_LEN].contains(&options_len) {
            return Ok(false);
        }
        reader.seek_relative(padded_len as i64)?;
        block.clear();
        reader.by_ref().take(options_len + 4).read_to_end(&mut block)?;
        if options_len > 0
            && !block.is_empty()
            && !block.starts_with(&DROP_COUNT_CODE.to_ne_bytes())
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The output of a capture: a file or standard output. It gets only whole blocks, so it is valid whenever it ends.
pub(crate) struct Sink {
    pub(crate) out: Box<dyn Write>,
    unwritten: Vec<u8>,
    frames: u64,
    limit: u64,
}

impl Sink {
    /// Opens `file`, or standard output for `-`, to take up to `count` frames.
    pub(crate) fn open(file: &Path, count: Option<u64>) -> Result<Self, Error> {
        let out: Box<dyn Write> = match file == Path::new("-") {
            true => Box::new(io::stdout()),
            false => Box::new(create(file)?),
        };
        let out = Box::new(BufWriter::new(out));
        Ok(Self { out, unwritten: Vec::new(), frames: 0, limit: count.unwrap_or(u64::MAX) })
    }

    pub(crate) fn is_full(&self) -> bool {
        self.frames >= self.limit
    }

    pub(crate) fn write(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.unwritten.extend_from_slice(chunk);
        let mut rest = &self.unwritten[..];
        while self.frames < self.limit
            && let [kind, len, ..] = rest.as_chunks().0
            && let Some(after) = rest.get(u32::from_ne_bytes(*len).max(1) as usize..)
        {
            self.frames += u64::from(u32::from_ne_bytes(*kind) == ENHANCED_PACKET_BLOCK);
            rest = after;
        }
        let whole = self.unwritten.len() - rest.len();
        self.out.write_all(self.unwritten.drain(..whole).as_slice())
    }

    /// Ends a capture with this `outcome`. A reader that has gone is no error.
    pub(crate) fn close(mut self, outcome: io::Result<()>) -> Result<(), Error> {
        tracing::info!("{} frames captured", self.frames);
        match outcome.and_then(|()| self.out.flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::during("capture")(error))
            }
            _ => Ok(()),
        }
    }
}

/// Returns the port that `place`, written `NODE:INTERFACE`, names.
pub(crate) fn find_port(plan: &Plan, place: &str) -> Result<(NodeId, PortId), Error> {
    let (node, interface) = place.split_once(':').unwrap_or((place, ""));
    let node =
        plan.find_node("", node).map_err(|error| Error::bad_input(error.cause, error.remedy))?;
    let interfaces: Vec<_> = match node.router() {
        Some(router) => plan.tables.routers[router.index()]
            .ports
            .iter()
            .map(|port| router_interface(port.peer))
            .collect(),
        None => vec![HOST_INTERFACE.into()],
    };
    let port = interfaces.iter().position(|known| known == interface).ok_or_else(|| {
        let places: Vec<_> = interfaces.iter().map(|known| format!("{node}:{known}")).collect();
        let remedy = format!(
            "{}the ports of {node} are {}",
            did_you_mean(place, &places),
            places.join(", ")
        );
        Error::bad_input(format!("there is no port `{place}`"), remedy)
    })?;
    Ok((node, PortId::new(port)))
}

/// Runs a scenario in virtual time, changed by `sets` (`KEY=VALUE`), and writes the frames at `place`
/// (`NODE:INTERFACE`) to `file`, or to standard output for `-`. It ends after `count` frames, or with the run.
pub fn capture_simulated(
    source: &Source,
    sets: &[String],
    place: &str,
    file: &Path,
    count: Option<u64>,
) -> Result<(), Error> {
    let case = source.load_to_run(&Override::from_sets(sets)?, false)?;
    case.warn();
    case.may_run()?;
    if case.scenario.telemetry.collector.is_some() {
        tracing::warn!("`capture` sends no reports to telemetry.collector; `run` does");
    }
    let port = find_port(&case.plan, place)?;
    let (mut sink, mut encoder, mut written) = (Sink::open(file, count)?, Encoder::new()?, Ok(()));
    let console = Console::new(Interrupt::catch()?);
    let ended = sim::capture(
        &case,
        &console.progress(&format!("capturing on {place}")),
        port,
        &mut |capture| {
            written = encoder.drain(capture).and_then(|chunk| sink.write(&chunk));
            written.is_ok() && !sink.is_full()
        },
    );
    sink.close(written).and(ended)
}
