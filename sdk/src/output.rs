//! Flushes the output that the program's runtime libraries hold. A restore does not repeat the
//! steps before its checkpoint, so what they printed must leave the process before it can be killed.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::Duration;

/// `std::ostream::flush` and the buffered standard streams, in libstdc++ and in libc++.
const CPP_SYMBOLS: [(&CStr, [&CStr; 2]); 2] = [
    (c"_ZNSo5flushEv", [c"_ZSt4cout", c"_ZSt4clog"]),
    (
        c"_ZNSt3__113basic_ostreamIcNS_11char_traitsIcEEE5flushEv",
        [c"_ZNSt3__14coutE", c"_ZNSt3__14clogE"],
    ),
];
const FORTRAN_TIMEOUT: Duration = Duration::from_secs(2);

/// Write errors stay in each stream's state, where the program finds them.
pub fn flush_output() {
    _ = std::io::stdout().flush();
    flush_cpp_streams();
    flush_fortran_units();
    flush_c_streams();
}

/// Returns the address of `name` in the libraries that the program has linked.
fn find_symbol(name: &CStr) -> Option<usize> {
    // SAFETY: `name` is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    (!address.is_null()).then(|| address.expose_provenance())
}

/// Calls the C function at `function` with one pointer.
unsafe fn call_function(function: usize, argument: *mut c_void) {
    let pointer = std::ptr::with_exposed_provenance::<c_void>(function);
    // SAFETY: the caller knows the function's type.
    unsafe { std::mem::transmute::<*const c_void, extern "C" fn(*mut c_void)>(pointer)(argument) }
}

/// After `sync_with_stdio(false)` these streams have buffers of their own.
fn flush_cpp_streams() {
    static STREAMS: LazyLock<Vec<(usize, usize)>> = LazyLock::new(|| {
        let pairs =
            CPP_SYMBOLS.iter().flat_map(|(flush, streams)| streams.map(|stream| (flush, stream)));
        pairs.filter_map(|(flush, stream)| find_symbol(flush).zip(find_symbol(stream))).collect()
    });
    for &(flush, stream) in &*STREAMS {
        let stream = std::ptr::with_exposed_provenance_mut::<usize>(stream);
        // SAFETY: the stream starts with its vtable pointer, which is null until it is constructed.
        unsafe {
            if stream.read() != 0 {
                call_function(flush, stream.cast());
            }
        }
    }
}

/// gfortran locks a unit for a whole I/O statement, which may be the one that calls the SDK, as in
/// `print *, stn_checkpoint()`. So another thread flushes, and the wait for it is bounded.
fn flush_fortran_units() {
    static FLUSH: LazyLock<Option<usize>> = LazyLock::new(|| find_symbol(c"_gfortran_flush_i4"));
    static FLUSHING: Mutex<()> = Mutex::new(());
    let Some(flush) = *FLUSH else { return };
    let (sender, receiver) = mpsc::channel::<()>();
    let flush_units = move || {
        let _sender = sender;
        if let Ok(_guard) = FLUSHING.try_lock() {
            // SAFETY: it takes a pointer to a unit's number, and null stands for all units.
            unsafe { call_function(flush, std::ptr::null_mut()) }
        }
    };
    if std::thread::Builder::new().spawn(flush_units).is_ok() {
        _ = receiver.recv_timeout(FORTRAN_TIMEOUT);
    }
}

/// `fflush(NULL)` would also wait for each stream on which another thread is blocked in a read.
#[cfg(target_env = "gnu")]
fn flush_c_streams() {
    unsafe extern "C" {
        fn _IO_list_lock();
        fn _IO_list_unlock();
        fn _IO_iter_begin() -> *mut c_void;
        fn _IO_iter_end() -> *mut c_void;
        fn _IO_iter_next(iterator: *mut c_void) -> *mut c_void;
        fn _IO_iter_file(iterator: *mut c_void) -> *mut libc::FILE;
        fn __fpending(stream: *mut libc::FILE) -> usize;
        fn __fwriting(stream: *mut libc::FILE) -> libc::c_int;
    }
    // SAFETY: no stream can be closed while glibc's list of them is locked.
    unsafe {
        _IO_list_lock();
        let mut iterator = _IO_iter_begin();
        while iterator != _IO_iter_end() {
            let stream = _IO_iter_file(iterator);
            if __fwriting(stream) != 0 && __fpending(stream) > 0 {
                libc::fflush(stream);
            }
            iterator = _IO_iter_next(iterator);
        }
        _IO_list_unlock();
    }
}

#[cfg(not(target_env = "gnu"))]
fn flush_c_streams() {
    // SAFETY: null stands for all streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}
