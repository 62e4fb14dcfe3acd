//! Reads certificates and private keys. A file is understood whole, or refused with the cause.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::client::files::{decode, read_bytes};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const DASHES: &str = "-----";

/// Each block's label, and the block on lines of its own. Files that were joined, indented or put
/// on one line have their line breaks elsewhere, and the library would skip such a block in silence.
fn blocks(text: &str) -> Result<Vec<(&str, String)>, &'static str> {
    const BROKEN: &str = "has a PEM block whose BEGIN or END line is missing or damaged";
    let mut pieces = text.split(BEGIN);
    let is_between_blocks = |text: &str| !text.contains("--END") && !text.contains("--BEGIN");
    pieces.next().filter(|before| is_between_blocks(before)).ok_or(BROKEN)?;
    let block = |piece| {
        let (label, rest) = str::split_once(piece, DASHES)?;
        let (body, after) = rest.split_once(&format!("{END}{label}{DASHES}"))?;
        let body: String = body.split_whitespace().collect();
        let block = format!("{BEGIN}{label}{DASHES}\n{body}\n{END}{label}{DASHES}\n");
        is_between_blocks(after).then_some((label, block))
    };
    pieces.map(|piece| block(piece).ok_or(BROKEN)).collect()
}

/// The certificates in a PEM or DER file. There is at least one.
pub(super) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    certificates(read_bytes(path)?).map_err(|cause| format!("{} {cause}", path.display()))
}

fn certificates(bytes: Vec<u8>) -> Result<Vec<CertificateDer<'static>>, String> {
    let Some(text) = decode(&bytes) else {
        let is_der = Certificate::from_der(&bytes).is_ok();
        let cause =
            "is neither PEM nor one certificate in DER; unpack a .p12 with `openssl pkcs12`";
        return if is_der { Ok(vec![bytes.into()]) } else { Err(cause.to_owned()) };
    };
    let mut all = Vec::new();
    for (label, block) in blocks(&text)? {
        match label {
            "CERTIFICATE" => {
                let der = CertificateDer::from_pem_slice(block.as_bytes()).ok();
                let der = der.filter(|der| Certificate::from_der(der).is_ok());
                all.push(der.ok_or(format!("is damaged in certificate {}", all.len() + 1))?);
            }
            // A chain and its key often share a file.
            _ if label.ends_with(" KEY") || label.ends_with(" PARAMETERS") => {}
            _ => return Err(format!("holds a {label:.40?}, where only a CERTIFICATE will do")),
        }
    }
    if all.is_empty() { Err("holds no certificate in PEM".to_owned()) } else { Ok(all) }
}

/// The one private key in a PEM or DER file.
pub(super) fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    key(read_bytes(path)?).map_err(|cause| format!("{} {cause}", path.display()))
}

fn key(bytes: Vec<u8>) -> Result<PrivateKeyDer<'static>, &'static str> {
    let Some(text) = decode(&bytes) else {
        return bytes.try_into().map_err(|_| "is neither PEM nor a private key in DER");
    };
    let mut keys = blocks(&text)?;
    keys.retain(|(label, _)| label.ends_with("PRIVATE KEY"));
    match &keys[..] {
        [] => Err("holds no private key in PEM"),
        [(_, block)] if block.contains("ENCRYPTED") => {
            Err("holds a key under a passphrase: take that off with `openssl pkey`")
        }
        [("OPENSSH PRIVATE KEY", _)] => Err("holds a key for SSH, not for TLS"),
        [(_, block)] => {
            PrivateKeyDer::from_pem_slice(block.as_bytes()).map_err(|_| "holds a damaged key")
        }
        _ => Err("holds more than one private key"),
    }
}
