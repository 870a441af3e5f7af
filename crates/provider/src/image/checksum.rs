//! Compares a file with the checksum of its source.

use ring::digest::{Context, Digest, SHA256, SHA512};

pub struct Checksum(Option<(Context, String)>);

pub fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The checksum of `file` in a list as `sha256sum` writes it, with or without `--tag`. A list may
/// also be a checksum and nothing else.
pub fn listed<'a>(list: &'a str, file: &str) -> Option<&'a str> {
    let is_digest = |word: &&str| {
        [64, 128].contains(&word.len()) && word.bytes().all(|it| it.is_ascii_hexdigit())
    };
    let is_the_file =
        |word: &str| word.trim_matches(['*', '(', ')']).rsplit('/').next() == Some(file);
    let lines = list.lines().filter(|line| line.split_whitespace().any(is_the_file));
    lines.flat_map(str::split_whitespace).chain([list.trim()]).find(is_digest)
}

impl Checksum {
    pub fn new(expected: Option<&str>) -> Self {
        Self(expected.map(|text| {
            let digits = text.rsplit(':').next().unwrap_or(text).to_lowercase();
            (Context::new(if digits.len() == 128 { &SHA512 } else { &SHA256 }), digits)
        }))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        if let Some((digest, _)) = &mut self.0 {
            digest.update(bytes);
        }
    }

    pub fn verify(self) -> Result<(), String> {
        let Some((digest, expected)) = self.0 else { return Ok(()) };
        let found = hex(digest.finish());
        if found == expected {
            return Ok(());
        }
        Err(format!(
            "the file's checksum is sha{}:{found}, and not the source's; check both the checksum and importFrom",
            found.len() * 4
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_checksum_is_found_in_each_usual_form_of_list() {
        let [own, other] = ["a", "b"].map(|digit| digit.repeat(64));
        for list in [
            format!("{other}  big-os.img\r\n{own} *os.img\r\n"),
            format!("{other}  os.img.xz\n{own}  ./os.img"),
            format!("# os.img: 5 bytes\nSHA256 (os.iso) = {other}\nSHA256 (os.img) = {own}\n"),
            format!("{own}\n"),
        ] {
            assert_eq!(listed(&list, "os.img"), Some(&*own), "{list}");
        }
        assert_eq!(listed(&format!("{other}  os.iso"), "os.img"), None);
    }
}
