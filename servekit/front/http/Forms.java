package servekit.front.http;

import io.netty.buffer.ByteBufUtil;
import io.netty.buffer.Unpooled;
import io.netty.handler.codec.http.DefaultFullHttpRequest;
import io.netty.handler.codec.http.EmptyHttpHeaders;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpHeaderValues;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.multipart.DefaultHttpDataFactory;
import io.netty.handler.codec.http.multipart.FileUpload;
import io.netty.handler.codec.http.multipart.HttpData;
import io.netty.handler.codec.http.multipart.HttpPostRequestDecoder;
import io.netty.handler.codec.http.multipart.InterfaceHttpData;
import io.netty.util.AsciiString;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.pytorch.serve.util.messages.InputParameter;
import servekit.front.pools.Refusal;
import servekit.front.pools.Refusal.Reason;

/** Splits a request's body into the parts that a handler gets. */
final class Forms {
    private static final Pattern FIRST_FIELD = Pattern.compile("[\\w.%+\\[\\]-]{1,64}=");
    private static final Pattern BOUNDARY = Pattern.compile("(?i);\\s*boundary=\"?([^\";]+)");
    private static final int EPILOGUE_BYTES = 4096;

    private Forms() {}

    static List<InputParameter> parts(HttpRequest request, byte[] body) {
        CharSequence type = HttpUtil.getMimeType(request);
        if (AsciiString.contentEqualsIgnoreCase(HttpHeaderValues.MULTIPART_FORM_DATA, type)) {
            checkWhole(request, body);
            return fields(request, body);
        }
        if (HttpHeaderValues.APPLICATION_X_WWW_FORM_URLENCODED.contentEqualsIgnoreCase(type)) {
            // curl gives this type to whatever --data-binary sends.
            if (FIRST_FIELD.matcher(text(body, 0, Math.min(body.length, 65))).lookingAt()) {
                return fields(request, body);
            }
            type = null;
        }
        return List.of(new Part("body", body, type));
    }

    static FullHttpRequest whole(HttpRequest request, byte[] body) {
        return new DefaultFullHttpRequest(
                request.protocolVersion(),
                request.method(),
                request.uri(),
                Unpooled.wrappedBuffer(body),
                request.headers(),
                EmptyHttpHeaders.INSTANCE);
    }

    /** Netty would drop an unfinished part, and say nothing. */
    private static void checkWhole(HttpRequest request, byte[] body) {
        Matcher boundary = BOUNDARY.matcher(request.headers().get(HttpHeaderNames.CONTENT_TYPE));
        if (!boundary.find()) {
            throw malformed("its Content-Type names no boundary");
        }
        String end = text(body, Math.max(0, body.length - EPILOGUE_BYTES), body.length);
        if (!end.contains("--" + boundary.group(1).strip() + "--")) {
            throw malformed("it does not end with its boundary");
        }
    }

    private static List<InputParameter> fields(HttpRequest request, byte[] body) {
        DefaultHttpDataFactory inMemory = new DefaultHttpDataFactory(false);
        HttpPostRequestDecoder form = null;
        try {
            form = new HttpPostRequestDecoder(inMemory, whole(request, body));
            List<InputParameter> parts = new ArrayList<>();
            for (InterfaceHttpData field : form.getBodyHttpDatas()) {
                String type = field instanceof FileUpload file ? file.getContentType() : null;
                byte[] value = ByteBufUtil.getBytes(((HttpData) field).getByteBuf());
                parts.add(new Part(field.getName(), value, type));
            }
            return parts;
        } catch (IOException | RuntimeException unreadable) {
            throw malformed("a field can't be read");
        } finally {
            if (form != null) {
                form.destroy();
            }
            inMemory.cleanAllHttpData();
        }
    }

    private static Refusal malformed(String fault) {
        return Reason.BAD_REQUEST.because(
                "The form is malformed: %s. Let your HTTP client build the form and its"
                        + " Content-Type, or send the file alone as the body.",
                fault);
    }

    private static String text(byte[] bytes, int start, int end) {
        return new String(bytes, start, end - start, StandardCharsets.ISO_8859_1);
    }

    /** Unlike its superclass, this does not copy the value. */
    private static final class Part extends InputParameter {
        private final byte[] value;

        Part(String name, byte[] value, CharSequence type) {
            super(name, new byte[0], type);
            this.value = value;
        }

        @Override
        public byte[] getValue() {
            return value;
        }
    }
}
