//! Turns the bytes that users store into text that guests accept.

use std::collections::BTreeMap;
use std::io::Read;

use crate::condition::{Problem, Reason};
use crate::names;

/// The most user data that a VM takes, in bytes, after unpacking and substitution.
pub const LIMIT: usize = 512 * 1024;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The user data in a Secret or ConfigMap, whose `data` is `None` if it does not exist.
pub fn from_object(
    object: &str,
    data: Option<&BTreeMap<String, Vec<u8>>>,
    key: Option<&str>,
) -> Result<String, Problem> {
    let key = key.unwrap_or(names::key::USER_DATA);
    let missing = |message| Problem::new(Reason::UserDataNotFound, message);
    let data =
        data.ok_or_else(|| missing(format!("waiting for {object}, which does not exist")))?;
    let stored = data.get(key).ok_or_else(|| {
        let keys: Vec<_> = data.keys().collect();
        missing(format!("waiting for key {key} in {object}, whose keys are {keys:?}"))
    })?;
    decode(stored).map_err(|problem| Problem::new(problem.reason, format!("{object}: {problem}")))
}

/// Cluster API's bootstrap data. Text is taken byte for byte.
pub fn bootstrap_data(stored: &[u8]) -> Result<String, Problem> {
    utf8(stored).map_or_else(|_| decode(stored), within_limit)
}

pub fn credentials_refused(secret: &str) -> Problem {
    invalid(format!(
        "cannot come from Secret {secret}, which a Provider logs in with; use another Secret"
    ))
}

/// Unpacks gzip, and gives UTF-8 with LF line ends and no byte-order mark.
/// No error quotes the content.
pub fn decode(stored: &[u8]) -> Result<String, Problem> {
    let mut unpacked = Vec::new();
    let bytes = if stored.starts_with(&GZIP_MAGIC) {
        // UTF-16 with CRLF may shrink to a quarter.
        let most = 4 * LIMIT + 2;
        flate2::read::MultiGzDecoder::new(stored)
            .take(most as u64 + 1)
            .read_to_end(&mut unpacked)
            .map_err(|error| invalid(format!("is damaged gzip ({error}); store it again")))?;
        if unpacked.len() > most {
            return Err(too_large());
        }
        &unpacked
    } else {
        stored
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => utf8(bytes)?,
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    within_limit(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

/// `<name>.<domain>`, unless the name already ends that way.
pub fn fqdn(name: &str, domain: &str) -> String {
    let suffix = format!(".{domain}");
    let qualified = name.to_lowercase().ends_with(&suffix.to_lowercase());
    if qualified { name.into() } else { format!("{name}{suffix}") }
}

fn utf8(bytes: &[u8]) -> Result<String, Problem> {
    let bad_byte = match std::str::from_utf8(bytes) {
        Ok(text) => match text.find('\0') {
            None => return Ok(text.into()),
            Some(position) => position,
        },
        Err(error) => error.valid_up_to(),
    };
    let line = 1 + bytes[..bad_byte].iter().filter(|byte| **byte == b'\n').count();
    Err(invalid(format!("is not UTF-8 text at line {line}; save it as UTF-8")))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, rest) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).ok().filter(|_| rest.is_empty());
    text.ok_or_else(|| invalid("is damaged UTF-16; save it as UTF-8".into()))
}

pub(crate) fn within_limit(text: String) -> Result<String, Problem> {
    if text.len() <= LIMIT { Ok(text) } else { Err(too_large()) }
}

fn too_large() -> Problem {
    let limit = LIMIT / 1024;
    invalid(format!("is over the limit of {limit} KiB; have the guest download large files"))
}

pub(crate) fn invalid(what: String) -> Problem {
    Problem::new(Reason::UserDataInvalid, format!("the user data {what}"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const TEXT: &str = "#cloud-config\nmotd: héllo 世界\n";

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn every_way_of_saving_a_file_gives_the_same_text() {
        let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
        let forms = [
            TEXT.as_bytes().to_vec(),
            TEXT.replace('\n', "\r").into_bytes(),
            windows.clone().into_bytes(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            gzip(windows.as_bytes()),
        ];
        for form in forms {
            assert_eq!(decode(&form).unwrap(), TEXT);
        }
    }

    #[test]
    fn what_is_not_text_is_refused_without_being_quoted() {
        let cases: [(&[u8], &str); 4] = [
            (b"secret\ncaf\xe9", "not UTF-8 text at line 2"),
            (b"s\0e\0c\0", "not UTF-8 text at line 1"),
            (b"\xff\xfes", "damaged UTF-16"),
            (&gzip(b"secret secret")[..14], "damaged gzip"),
        ];
        for (bytes, expected) in cases {
            let message = decode(bytes).unwrap_err().message;
            assert!(message.contains(expected) && !message.contains("secret"), "{message}");
        }
    }

    #[test]
    fn the_limit_applies_after_unpacking() {
        assert!(decode(&vec![b'a'; LIMIT]).is_ok());
        assert_eq!(decode(&vec![b'a'; LIMIT + 1]), Err(too_large()));
        assert_eq!(decode(&gzip(&vec![b'a'; 8 * LIMIT])), Err(too_large()));
    }
}
