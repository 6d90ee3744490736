#include "proto/net/tcp_state.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <string.h>

struct tcp_state tcp_state_of(int fd)
{
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return (struct tcp_state){
        .round_trip_us = info.tcpi_min_rtt == UINT32_MAX ? 0 : info.tcpi_min_rtt,
        .window_segments = info.tcpi_snd_cwnd,
        .unsent_bytes = info.tcpi_notsent_bytes,
        .flying_bytes = (uint64_t)info.tcpi_unacked * info.tcpi_snd_mss,
        .acked_bytes = info.tcpi_bytes_acked,
        .busy_us = info.tcpi_busy_time,
    };
}

bool tcp_uses_bbr(int fd)
{
    char name[16] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1});
    return strncmp(name, "bbr", 3) == 0;
}
