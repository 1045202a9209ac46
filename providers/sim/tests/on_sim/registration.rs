//! Registering real mappings.

#![allow(unsafe_code)]

use std::io::Write;

use dapl_evd::{Access, Buffers, Error, Event, Post, Segment, Source};
use dapl_sim::Fabric;
use memmap2::{MmapMut, MmapOptions};
use rustix::{
    mm::{MapFlags, ProtFlags, mmap_anonymous, munmap},
    param::page_size,
};

use crate::rig::{Outcome, Rig, take_all, told};

#[test]
fn each_kind_of_bad_range_has_its_own_error() -> Outcome {
    let (host, page) = (Fabric::new(0).new_host()?, page_size());
    let read_only = MmapMut::map_anon(page)?.make_read_only()?;
    let refusal = |start: *const u8, len| {
        let (zone, source) = (host.adapter().zone(), Source::Host { start: start.cast_mut(), len });
        // SAFETY: both are expected to fail, and a result would be dropped unused.
        let (local, remote) = unsafe {
            (zone.register_raw(source, true), zone.expose_raw(source, Access::REMOTE_WRITE))
        };
        let (local, remote) = (local.unwrap_err(), remote.unwrap_err());
        assert_eq!(local.to_string(), remote.to_string());
        assert!(local.to_string().contains(&format!("{len} bytes at {:#x}", start.addr())));
        local
    };
    let reason = |error| match error {
        Error::InvalidRange { reason, .. } => reason,
        other => panic!("{other}"),
    };
    assert!(matches!(refusal(read_only.as_ptr(), page), Error::NoPermission { .. }));
    assert!(reason(refusal(read_only.as_ptr(), usize::MAX)).contains("wraps"));

    // Low in the address space, where the kernel puts no other thread's mapping.
    let (hint, flags) = (std::ptr::without_provenance_mut(1 << 32), MapFlags::PRIVATE);
    // SAFETY: without `FIXED` this makes a new mapping, and only that is unmapped.
    unsafe {
        let start = mmap_anonymous(hint, 3 * page, ProtFlags::READ | ProtFlags::WRITE, flags)?;
        munmap(start.byte_add(page), page)?;
        assert!(reason(refusal(start.cast(), 3 * page)).contains("hole"));
        assert!(reason(refusal(start.byte_add(page).cast(), page)).contains("start is not mapped"));
        munmap(start, page)?;
        munmap(start.byte_add(2 * page), page)?;
    }
    Ok(())
}

#[test]
fn read_only_memory_is_sent_and_read_but_never_written() -> Outcome {
    let rig = Rig::on(Fabric::new(0))?;
    let mapping = || {
        let mut mapping = MmapMut::map_anon(8)?;
        mapping.copy_from_slice(b"constant");
        mapping.make_read_only()
    };
    let (client, server) = rig.connect()?;
    let frozen = rig.client.host.adapter().zone().register_read_only(mapping()?)?;
    let exposed = rig.server.host.adapter().zone().expose_read_only(mapping()?)?;
    assert!(matches!(client.recv(frozen.clone()).unwrap_err().error(), Error::Frozen));
    assert!(matches!(exposed.write(0, b"x"), Err(Error::Frozen)));
    rig.server.receive(&server, [0])?;
    client.post(Post::read(rig.client.pool.get()?, exposed.remote()))?;
    client.send(frozen.clone())?;
    rig.fabric.settle();
    let events = [&rig.client.evd, &rig.server.evd].map(take_all);
    let holds =
        |it: &&Event| matches!(it, Event::Completion(it) if it.buffers().to_vec() == b"constant");
    assert_eq!(events.iter().flatten().filter(holds).count(), 3);
    client.post(Post::write(frozen, exposed.remote()))?;
    rig.fabric.run();
    assert_eq!(told(&rig.client.evd), ["Write 0 Failed(RemoteAccess)", "broken"]);
    Ok(())
}

#[test]
fn memory_comes_back_from_its_buffer_once_no_part_is_left() -> Outcome {
    let host = Fabric::new(0).new_host()?;
    let mut buffer = host.adapter().zone().register(vec![0_u8; 8])?.into_buffer()?;
    buffer.clear();
    write!(buffer, "{}", 123_456)?;
    assert_eq!(buffer.write(b"789")?, 2);

    let rest = buffer.split_off(4)?;
    let parts = Buffers::from([buffer.into_region().unwrap_err().into_inner(), rest]);
    let parts = parts.into_buffer().unwrap_err().into_inner();
    let Some(Segment::Buffer(first)) = parts.into_segments().next() else { panic!("no buffer") };
    assert_eq!(&first[..], b"1234");
    assert_eq!(first.into_region()?.into_inner::<Vec<u8>>()?, b"12345678");
    Ok(())
}

#[test]
fn regions_of_one_and_eight_gibibytes_work_to_their_last_byte() -> Outcome {
    for size in [1 << 30, 8 << 30] {
        let rig = Rig::on(Fabric::new(0))?;
        let (client, _server) = rig.connect()?;
        let sparse = || MmapOptions::new().len(size).no_reserve_swap().map_anon();
        let mut source = sparse()?;
        source[size - 4..].copy_from_slice(b"last");
        let source = rig.client.host.adapter().zone().register(source)?.freeze();
        let target = rig.server.host.adapter().zone().expose(sparse()?, Access::REMOTE_WRITE)?;
        let end = target.remote().slice(size as u64 - 4..)?;
        client.post(Post::write(source.slice(size - 4..)?, end))?;
        rig.fabric.run();
        assert_eq!(told(&rig.client.evd), ["Write 0 Success"]);
        assert_eq!(&target.revoke()[size - 4..], b"last");
    }
    Ok(())
}
