//! Reads a map with an arbitrary header. The result must be an error or a finite grid of the declared size.
#![no_main]

use crai_batch::map::{MapFormat, MapOptions, MapStream};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let format = [MapFormat::Mrc, MapFormat::Ccp4, MapFormat::Rec][data.len() % 3];
    if let Ok(map) = MapStream::new(format, MapOptions::default()).read(&mut &data[..]) {
        assert_eq!(map.lanczos.volume.size, map.header.get_grid_size());
        assert!(map.lanczos.volume.data.iter().all(|value| value.is_finite()));
        assert!(
            map.header
                .get_grid_to_map_transform()
                .to_matrix()
                .iter()
                .chain(&map.lanczos.origin.coords)
                .all(|value| value.is_finite())
        );
    }
});
