package servekit.front.http;

import io.netty.buffer.ByteBuf;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.handler.codec.DecoderResult;
import io.netty.handler.codec.http.DefaultHttpRequest;
import io.netty.handler.codec.http.DefaultLastHttpContent;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpObject;
import io.netty.handler.codec.http.HttpVersion;
import java.net.ProtocolException;
import java.util.HashSet;
import java.util.Locale;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Checks the raw bytes before Netty's decoder, which is old enough to tidy what it should refuse.
 * A proxy that read such a request differently would let a second request in unchecked. The rules
 * are RFC 9112's, and cover CVE-2021-43797, CVE-2025-58056, CVE-2026-33870 and CVE-2026-50020.
 */
final class Framing extends ChannelInboundHandlerAdapter {
    private static final String TOKEN = "[\\w!#$%&'*+.^`|~-]+";
    private static final Pattern REQUEST_LINE = Pattern.compile(TOKEN + " [^ \\t]+ HTTP/1\\.([01])", Pattern.DOTALL);
    private static final Pattern HEADER = Pattern.compile("(" + TOKEN + "):(.*)", Pattern.DOTALL);
    private static final Pattern CHUNK_SIZE = Pattern.compile("0*(\\p{XDigit}{1,7})(;[\\w;=.-]*)?");
    private static final int LONGEST_LINE = 8192;

    private enum Part { REQUEST_LINE, HEADER, CHUNK_SIZE, CHUNK_END, TRAILER, REFUSED }

    private final StringBuilder line = new StringBuilder();
    private final Set<String> seen = new HashSet<>(); // of the headers that may come only once
    private Part part = Part.REQUEST_LINE;
    private boolean isOld; // HTTP/1.0
    private long contentLength;
    private long toSkip; // of a body or a chunk

    @Override
    public void channelRead(ChannelHandlerContext context, Object message) {
        ByteBuf bytes = (ByteBuf) message;
        if (part == Part.REFUSED) {
            bytes.release();
            return;
        }
        int at = bytes.readerIndex();
        try {
            while (at < bytes.writerIndex()) {
                int skipped = (int) Math.min(toSkip, bytes.writerIndex() - at);
                if (skipped == 0) {
                    read((char) bytes.getUnsignedByte(at));
                }
                toSkip -= skipped;
                at += Math.max(1, skipped);
            }
        } catch (ProtocolException fault) {
            HttpObject failed = part.compareTo(Part.HEADER) <= 0
                    ? new DefaultHttpRequest(HttpVersion.HTTP_1_1, HttpMethod.GET, "/")
                    : new DefaultLastHttpContent();
            failed.setDecoderResult(DecoderResult.failure(fault));
            part = Part.REFUSED;
            context.fireChannelRead(bytes.writerIndex(at)); // so the decoder never ends this line
            context.fireChannelRead(failed);
            return;
        }
        context.fireChannelRead(bytes);
    }

    private void read(char next) throws ProtocolException {
        boolean followsReturn = line.length() > 0 && line.charAt(line.length() - 1) == '\r';
        require(followsReturn == (next == '\n'), "a line does not end with CR LF");
        if (next == '\n') {
            take(line.substring(0, line.length() - 1));
            line.setLength(0);
            return;
        }
        require(next >= ' ' && next != 127 || next == '\t' || next == '\r', "a line has a control character");
        require(line.append(next).length() <= LONGEST_LINE, "a line is too long");
    }

    private void take(String text) throws ProtocolException {
        if (part == Part.CHUNK_SIZE) {
            toSkip = Long.parseLong(match(CHUNK_SIZE, text, "a chunk's size").group(1), 16);
            part = toSkip == 0 ? Part.TRAILER : Part.CHUNK_END;
        } else if (part == Part.CHUNK_END) {
            require(text.isEmpty(), "a chunk is longer than its size");
            part = Part.CHUNK_SIZE;
        } else if (text.isEmpty()) {
            boolean hasChunks = part == Part.HEADER && seen.contains("transfer-encoding");
            toSkip = part == Part.HEADER ? contentLength : 0;
            part = hasChunks ? Part.CHUNK_SIZE : Part.REQUEST_LINE;
        } else if (part == Part.REQUEST_LINE) {
            isOld = match(REQUEST_LINE, text, "the request line").group(1).equals("0");
            contentLength = 0;
            seen.clear();
            part = Part.HEADER;
        } else {
            Matcher header = match(HEADER, text, "a header's name");
            takeHeader(header.group(1).toLowerCase(Locale.ROOT), header.group(2).trim());
        }
    }

    private void takeHeader(String name, String value) throws ProtocolException {
        // Netty gives a request with these keys a body of 8 bytes.
        require(!name.equals("sec-websocket-key1"), "it has a header of a draft of WebSocket");
        boolean isLength = name.equals("content-length");
        boolean isCoding = name.equals("transfer-encoding");
        if (isLength || isCoding || name.equals("host")) {
            require(seen.add(name) && part == Part.HEADER, "it has " + name + " twice, or in a trailer");
        }
        if (isLength) {
            require(value.matches("\\d{1,18}"), "Content-Length is not one number");
            contentLength = Long.parseLong(value);
        }
        require(!isCoding || value.equalsIgnoreCase("chunked") && !isOld, "Transfer-Encoding is not HTTP/1.1's chunked");
        require(
                !(seen.contains("content-length") && seen.contains("transfer-encoding")),
                "it has both Content-Length and Transfer-Encoding");
    }

    private static Matcher match(Pattern pattern, String text, String subject) throws ProtocolException {
        Matcher matcher = pattern.matcher(text);
        require(matcher.matches(), subject + " is malformed");
        return matcher;
    }

    private static void require(boolean holds, String fault) throws ProtocolException {
        if (!holds) {
            throw new ProtocolException(fault);
        }
    }
}
