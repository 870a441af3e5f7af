//! Damages sound inputs at random, for the tests of parsers. The same `SEED` gives the same ones.

const ROUNDS: usize = 20_000;
const TROUBLE: [&[u8]; 12] = [
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"\0\0\0\0",
    b"18446744073709551615",
    b"4294967295",
    b"-1",
    b"1e999",
    "é".as_bytes(),
    b",=:/",
    b"<a>",
    b"&#0;",
    b"\"",
];

pub fn mutants(samples: &[impl AsRef<[u8]>]) -> impl Iterator<Item = Vec<u8>> {
    let seed = std::env::var("SEED").ok().and_then(|seed| seed.parse().ok());
    let mut rng = fastrand::Rng::with_seed(seed.unwrap_or(1));
    samples.iter().cycle().take(ROUNDS).map(move |sample| {
        let mut bytes = sample.as_ref().to_vec();
        for _ in 0..rng.usize(1..4) {
            let start = rng.usize(..=bytes.len());
            let span = start..bytes.len().min(start + rng.usize(..12));
            let trouble = TROUBLE[rng.usize(..TROUBLE.len())];
            let (span, new) = match rng.usize(..6) {
                0 => (start..bytes.len(), Vec::new()),
                1 => (span, Vec::new()),
                2 => (span.clone(), bytes[span].repeat(rng.usize(2..50))),
                3 => (span.clone(), span.map(|_| rng.u8(..)).collect()),
                4 => (start..bytes.len().min(start + trouble.len()), trouble.into()),
                _ => (span, trouble.into()),
            };
            bytes.splice(span, new);
        }
        bytes
    })
}

pub fn mutant_texts(samples: &[impl AsRef<[u8]>]) -> impl Iterator<Item = String> {
    mutants(samples).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}
