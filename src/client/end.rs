//! Why a connection ends, and what its client is told.

use super::counters::Closes;
use super::transport::Fault;

/// Why a connection ends.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum End {
    Left,
    UnknownOperation,
    ParserError,
    BadProtocolVersion,
    NoRespondersWithoutHeaders,
    LineTooLong,
    PayloadTooLarge,
    Unauthorized,
    Jwt,
    /// A reload has left a hash that only a new login can be checked against.
    CredentialChanged,
    LoginTimeout,
    /// The workers did not get to its handshake or password in time.
    LoginBacklog,
    TlsRequired,
    Transport(Box<Fault>),
    SlowConsumer,
    StalledUpload,
    InputOverflow,
    Gap,
    Stale,
    TooManyConnections,
    Drain,
}

impl End {
    /// The error for the client, word for word as nats-server has it. Some clients close for good
    /// on an error that they do not know, and all reconnect after a silent close, so there is one
    /// only where nats-server sends it too.
    pub fn error(&self) -> Option<&'static str> {
        Some(match self {
            Self::UnknownOperation => "Unknown Protocol Operation",
            Self::BadProtocolVersion => "invalid client protocol",
            Self::NoRespondersWithoutHeaders => "no responders requires headers support",
            Self::LineTooLong => "maximum control line exceeded",
            Self::PayloadTooLarge => "Maximum Payload Violation",
            Self::Unauthorized => "Authorization Violation",
            Self::Jwt => "Authorization Violation: bruit takes no JWT. Use an NKey or a password",
            Self::LoginTimeout => "Authentication Timeout",
            Self::TlsRequired => "Secure Connection - TLS Required",
            Self::Stale => "Stale Connection",
            Self::TooManyConnections => "maximum connections exceeded",
            _ => return None,
        })
    }

    /// What the log says, unless this is an ordinary end.
    pub fn fault(&self) -> Option<String> {
        let text = match self {
            Self::ParserError => "Parser Error",
            Self::CredentialChanged => "its password or token has a new hash",
            Self::LoginBacklog => "too many logins were waiting to be checked",
            Self::Transport(fault) => return Some(fault.to_string()),
            Self::SlowConsumer => "Slow Consumer",
            Self::StalledUpload => "it stalled within a message while others waited for memory",
            Self::InputOverflow => "the memory for clients' input is full",
            Self::Gap => "messages for it may have been lost",
            told => told.error()?,
        };
        Some(text.to_owned())
    }

    pub fn counter<'a>(&self, closes: &'a mut Closes) -> &'a mut u64 {
        match self {
            Self::Left => &mut closes.left,
            Self::LineTooLong | Self::PayloadTooLarge => &mut closes.too_large,
            Self::Unauthorized | Self::Jwt | Self::CredentialChanged | Self::LoginTimeout => {
                &mut closes.unauthorized
            }
            Self::LoginBacklog => &mut closes.login_backlog,
            Self::TlsRequired => &mut closes.tls,
            Self::Transport(fault) => match **fault {
                Fault::Tls(_) => &mut closes.tls,
                Fault::WebSocket(_) => &mut closes.websocket,
            },
            Self::UnknownOperation
            | Self::ParserError
            | Self::BadProtocolVersion
            | Self::NoRespondersWithoutHeaders => &mut closes.protocol,
            Self::SlowConsumer => &mut closes.slow_consumer,
            Self::StalledUpload | Self::InputOverflow => &mut closes.input_memory,
            Self::Gap => &mut closes.gap,
            Self::Stale => &mut closes.stale,
            Self::TooManyConnections => &mut closes.connection_limit,
            Self::Drain => &mut closes.drain,
        }
    }
}

impl From<Fault> for End {
    fn from(fault: Fault) -> Self {
        Self::Transport(Box::new(fault))
    }
}

pub(super) fn error_line(text: &str) -> String {
    format!("-ERR '{text}'\r\n")
}
