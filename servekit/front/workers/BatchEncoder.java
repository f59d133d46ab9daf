package servekit.front.workers;

import io.netty.buffer.ByteBuf;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;
import org.pytorch.serve.util.codec.ModelRequestEncoder;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.ModelInferenceRequest;
import org.pytorch.serve.util.messages.RequestInput;

/**
 * Writes a batch to a worker as TorchServe does, but with a buffer of the right size for each
 * request. TorchServe grows one buffer by copying, and soon past the sizes that Netty reuses.
 */
final class BatchEncoder extends ModelRequestEncoder {
    private static final int ROOM_FOR_HEADERS = 2048;

    BatchEncoder() {
        super(true);
    }

    @Override
    public void write(ChannelHandlerContext context, Object message, ChannelPromise promise)
            throws Exception {
        if (!(message instanceof ModelInferenceRequest batch) || batch.getRequestBatch().isEmpty()) {
            super.write(context, message, promise);
            return;
        }
        var requests = batch.getRequestBatch();
        for (int index = 0; index < requests.size(); index++) {
            ByteBuf frame = frameOf(context, batch.getModelName(), requests.get(index));
            // A frame is a command's byte, its requests, and an integer that ends them.
            boolean isLast = index == requests.size() - 1;
            frame.skipBytes(index == 0 ? 0 : 1);
            frame.writerIndex(frame.writerIndex() - (isLast ? 0 : Integer.BYTES));
            context.write(frame, isLast ? promise : context.newPromise());
        }
    }

    private ByteBuf frameOf(ChannelHandlerContext context, String model, RequestInput request) {
        int size = ROOM_FOR_HEADERS;
        for (InputParameter part : request.getParameters()) {
            size += part.getValue().length;
        }
        ModelInferenceRequest alone = new ModelInferenceRequest(model);
        alone.addRequest(request);
        ByteBuf frame = context.alloc().ioBuffer(size);
        try {
            encode(context, alone, frame);
        } catch (RuntimeException | Error failure) {
            frame.release();
            throw failure;
        }
        return frame;
    }
}
