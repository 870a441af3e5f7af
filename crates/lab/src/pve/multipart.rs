//! Uploads. The real server does not parse multipart: it expects a few parts in a fixed order.

use super::wire::{Decoded, plain};

const FIELDS: [&str; 3] = ["content", "checksum-algorithm", "checksum"];

pub fn read(decoded: &mut Decoded, content_type: &str, body: &[u8]) {
    let Some((_, boundary)) = content_type.split_once("boundary=") else {
        return decoded.reject(501, "upload without boundary");
    };
    let delimiter = format!("\r\n--{}", boundary.trim_matches('"'));
    let mut rest = body;
    let mut expected = FIELDS.iter();
    while let Some((head, content)) = split(rest, "\r\n\r\n") {
        let head = String::from_utf8_lossy(head);
        if !head.contains("Content-Disposition: ") {
            return decoded.reject(500, "a part has no 'Content-Disposition' in that spelling");
        }
        let name = attribute(&head, "name").unwrap_or_default();
        if let Some(filename) = attribute(&head, "filename") {
            if name != "filename" {
                return decoded
                    .reject(400, "wrong field name for file upload, expected 'filename'");
            }
            let Some((file, _)) = split(content, &format!("{delimiter}--")) else { break };
            if split(file, &delimiter).is_some() {
                decoded.misuses.push("fields after the file end up in the file".into());
            }
            decoded.params.insert("filename".into(), filename.into());
            decoded.upload = file.into();
            return;
        }
        let Some((value, next)) = split(content, &delimiter) else { break };
        if !expected.any(|field| *field == name) {
            break;
        }
        decoded.params.insert(name.into(), String::from_utf8_lossy(value).into());
        rest = next;
    }
    decoded.misuses.push(format!("multipart must have {FIELDS:?} in order, and then the file"));
    decoded.rejection = Some(plain(400, "Bad Request", ""));
}

fn attribute<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    Some(head.split_once(&format!("; {name}=\""))?.1.split_once('"')?.0)
}

fn split<'a>(bytes: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let separator = separator.as_bytes();
    let at = bytes.windows(separator.len()).position(|it| it[0] == b'\r' && it == separator)?;
    Some((&bytes[..at], &bytes[at + separator.len()..]))
}
