//! The `perf` client, which requests a test.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};

use socket2::{Domain, SockRef, Socket, Type};
use xorfabric_proto::Time;

use super::PerfOptions;
use super::protocol::Session;
use super::protocol::{self, Message, PATIENCE, Test};
use crate::Error;
use crate::console::Interrupt;

pub(super) fn run(
    host: &str,
    test: Test,
    options: &PerfOptions,
    interval: Time,
    interrupt: &Interrupt,
) -> Result<(), Error> {
    let control = connect(host, options).map_err(|error| {
        Error::during(format!("reach {host}, port {}", options.port))(error)
            .remedy("start `xorfabric perf -s` there")
    })?;
    let session = open(control, test, options).map_err(|error| {
        Error::during(format!("start a test with {host}"))(error)
            .remedy("the other end must be an idle `xorfabric perf -s`; iperf3's will not do")
    })?;
    session.run(options, interval, interrupt, || {})
}

fn connect(host: &str, options: &PerfOptions) -> io::Result<TcpStream> {
    let is_ipv6 = options.ipv6.or(options.bind.map(|own| own.is_ipv6()));
    let mut failure = io::Error::other("it has no address of this version of IP");
    for server in (host, options.port)
        .to_socket_addrs()?
        .filter(|server| is_ipv6.is_none_or(|is| is == server.is_ipv6()))
    {
        let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
        options.bind.map_or(Ok(()), |own| socket.bind(&SocketAddr::new(own, 0).into()))?;
        match socket.connect_timeout(&server.into(), PATIENCE) {
            Ok(()) => return Ok(socket.into()),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn open(control: TcpStream, mut test: Test, options: &PerfOptions) -> io::Result<Session> {
    protocol::prepare(&control)?;
    let (mut own, server) = (control.local_addr()?, control.peer_addr()?);
    own.set_port(0);
    if test.is_udp && options.length.is_none() {
        test.length =
            (SockRef::from(&control).tcp_mss()? as usize).clamp(protocol::HEADER_LEN, 32 << 10);
    }
    let bound = |_| {
        test.socket(Domain::for_address(server))
            .and_then(|socket| socket.bind(&own.into()).map(|()| socket))
    };
    let sockets = (0..test.streams).map(bound).collect::<io::Result<Vec<_>>>()?;
    let ports = sockets
        .iter()
        .filter_map(|socket| Some(socket.local_addr().ok()?.as_socket()?.port()))
        .collect();

    let asked = protocol::now();
    Message::Hello { version: protocol::VERSION, test: test.clone(), ports }.send(&control)?;
    let (cookie, is_one_way) = match Message::receive(&control)? {
        // Two copies of one virtual machine have the same name for their clocks, but not the same time.
        Message::Accepted { cookie, clock, now } => {
            let is_shared = clock.is_some()
                && clock == protocol::clock_name()
                && (asked..=protocol::now()).contains(&Time::nanos(now));
            (cookie, is_shared && !options.round_trip)
        }
        other => return Err(other.out_of_turn()),
    };
    for socket in &sockets {
        socket.connect_timeout(&server.into(), PATIENCE)?;
        if !test.is_udp {
            Message::Join { cookie }.send(&socket.try_clone()?.into())?;
        }
    }
    Message::Start { is_one_way }.send(&control)?;
    match Message::receive(&control)? {
        Message::Go => Ok(Session {
            control,
            sockets,
            is_sender: !test.is_reverse,
            is_client: true,
            is_one_way,
            test,
        }),
        other => Err(other.out_of_turn()),
    }
}
