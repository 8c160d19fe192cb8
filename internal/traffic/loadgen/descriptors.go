package loadgen

import (
	"os"

	"golang.org/x/sys/unix"
)

// reserveDescriptors grows the process's table of file descriptors before a run. Linux doubles it
// on demand, and each time holds up every thread that opens a socket for tens of milliseconds.
func reserveDescriptors() {
	var limit unix.Rlimit
	file, err := os.Open(os.DevNull)
	if err != nil {
		return // the table will grow when it must
	}
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil {
		if high, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, int(min(limit.Cur, 1<<15))-1); err == nil {
			_ = unix.Close(high)
		}
	}
	_ = file.Close()
}
