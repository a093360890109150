//! The `perf` server, which waits for tests. It sends to no address but the client's.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, Socket, Type};
use xorfabric_proto::Time;

use super::PerfOptions;
use super::protocol::Session;
use super::protocol::{self, Message, PATIENCE};
use crate::console::Interrupt;
use crate::{Error, print};

const BUSY: &str = "the server is busy with another test";

fn listen(options: &PerfOptions) -> io::Result<TcpListener> {
    let on = |address: IpAddr| {
        let address = SocketAddr::new(address, options.port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(options.ipv6.is_some())?;
        }
        socket.bind(&address.into())?;
        socket.listen(256).map(|()| socket.into())
    };
    match (options.bind, options.ipv6) {
        (Some(address), _) => on(address),
        (_, Some(false)) => on(Ipv4Addr::UNSPECIFIED.into()),
        (_, Some(true)) => on(Ipv6Addr::UNSPECIFIED.into()),
        _ => on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into())),
    }
}

/// Returns the next connection, if one comes within a tenth of a second.
fn accept(listener: &TcpListener) -> Option<TcpStream> {
    let timeout = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
    rustix::event::poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&timeout)).ok()?;
    listener
        .accept()
        .ok()
        .map(|(stream, _)| stream)
        .filter(|stream| protocol::prepare(stream).is_ok())
}

pub(super) fn serve(
    options: &PerfOptions,
    interval: Time,
    interrupt: &Interrupt,
) -> Result<(), Error> {
    let listener = listen(options).map_err(|error| {
        Error::during(format!("listen on port {}", options.port))(error)
            .remedy("choose another with `-p`")
    })?;
    let mut is_announced = false;
    while interrupt.check().is_ok() {
        if !std::mem::replace(&mut is_announced, true) {
            let line = format!("Server listening on {}", listener.local_addr()?.port());
            if options.json { tracing::info!("{line}") } else { print(line + "\n")? }
        }
        let Some(control) = accept(&listener) else { continue };
        // A connection that only probes whether the port is open is no test.
        let hello = match Message::receive(&control) {
            Ok(hello) => hello,
            Err(error) => {
                tracing::warn!("a connection brought no test: {error}");
                continue;
            }
        };
        let turn_away =
            || drop(listener.accept().map(|(other, _)| Message::Refused(BUSY.into()).send(&other)));
        let generated = open(&listener, &control, hello)
            .inspect_err(|error| _ = Message::Refused(error.to_string()).send(&control))
            .map_err(Error::during("start a test"))
            .and_then(|session| session.run(options, interval, interrupt, turn_away))
            .inspect_err(|error| super::report_failure(options, error));
        if options.one_off {
            return generated;
        }
        generated.unwrap_or_else(|error| tracing::warn!("{error}"));
        is_announced = false;
    }
    Ok(())
}

fn open(listener: &TcpListener, control: &TcpStream, hello: Message) -> io::Result<Session> {
    let Message::Hello { version: protocol::VERSION, test, ports } = hello else {
        return Err(io::Error::other("the two ends are of different versions"));
    };
    test.check().map_err(|invalid| io::Error::other(invalid.cause))?;
    let (own, mut client, mut sockets) = (control.local_addr()?, control.peer_addr()?, Vec::new());
    for &port in ports.iter().take(test.streams).filter(|_| test.is_udp) {
        // All UDP streams share the server's port, and the kernel tells them apart by the client's port.
        let socket = test.socket(Domain::for_address(own))?;
        client.set_port(port);
        socket.set_reuse_address(true)?;
        socket.bind(&own.into())?;
        sockets.push(socket.connect(&client.into()).map(|()| socket)?);
    }
    let (cookie, began) = (RandomState::new().hash_one(0), Instant::now());
    Message::Accepted { cookie, clock: protocol::clock_name(), now: protocol::now().as_nanos() }
        .send(control)?;
    while sockets.len() < test.streams {
        if began.elapsed() > PATIENCE {
            return Err(io::Error::other("the client has not opened its streams"));
        }
        let Some(stream) = accept(listener) else { continue };
        if matches!(Message::receive(&stream), Ok(Message::Join { cookie: theirs }) if theirs == cookie && !test.is_udp)
        {
            let socket = stream.into();
            sockets.push(test.configure(&socket).map(|()| socket)?);
        } else {
            // This connection does not belong to the test, so an error on it must not fail the test.
            let _ = Message::Refused(BUSY.into()).send(&stream);
        }
    }
    let is_one_way = match Message::receive(control)? {
        Message::Start { is_one_way } => is_one_way,
        other => return Err(other.out_of_turn()),
    };
    Message::Go.send(control)?;
    Ok(Session {
        control: control.try_clone()?,
        sockets,
        is_sender: test.is_reverse,
        is_client: false,
        is_one_way,
        test,
    })
}
