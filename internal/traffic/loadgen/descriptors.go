package loadgen

import (
	"os"

	"golang.org/x/sys/unix"
)

// reservedDescriptors is enough for any load that one process can time.
const reservedDescriptors = 1 << 15

// reserveDescriptors grows the process's table of file descriptors before a run. Linux doubles it
// on demand, and each time holds up every thread that opens a socket for tens of milliseconds.
//
// It ignores errors, since the table then still grows when it must.
func reserveDescriptors() {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return
	}
	file, err := os.Open(os.DevNull)
	if err != nil {
		return
	}
	defer file.Close() //nolint:errcheck // nothing was written

	highest := int(min(limit.Cur, reservedDescriptors)) - 1
	duplicate, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, highest)
	if err == nil {
		_ = unix.Close(duplicate)
	}
}
