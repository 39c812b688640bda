"""The chat templates that --data.chat-template names. With tools, they give the text that Qwen and Llama 3.1 read."""

CHATML = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {{- messages[0].content ~ '\n\n' if has_system }}
    {{- '# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' }}
    {{- 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson ~ '\n' }}
    {%- endfor %}
    {{- '</tools>\n\nFor each function call, return a json object with function name and arguments within ' }}
    {{- '<tool_call></tool_call> XML tags:\n' }}
    {{- '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for turn in (messages[1:] if tools and has_system else messages) %}
    {%- if turn['role'] == 'tool' %}
        {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}
        {{- '\n<tool_response>\n' ~ turn.content ~ '\n</tool_response>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
    {%- elif 'tool_calls' in turn and turn.tool_calls %}
        {{- '<|im_start|>' ~ turn.role }}
        {{- '\n' ~ turn.content if turn.content }}
        {%- for call in turn.tool_calls %}
            {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} %}
            {{- '\n<tool_call>\n' ~ written | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- else %}
        {{- '<|im_start|>' ~ turn['role'] ~ '\n' ~ turn['content'] ~ '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
""".strip()

LLAMA3 = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token }}
{%- if tools %}
    {{- header('system') ~ 'Environment: ipython\nCutting Knowledge Date: December 2023\n' }}
    {{- 'Today Date: ' ~ date_string | default('26 Jul 2024') ~ '\n\n' }}
    {{- messages[0].content | trim if has_system }}
    {{- '<|eot_id|>' }}
{%- endif %}
{%- for turn in (messages[1:] if tools and has_system else messages) %}
    {{- header('ipython' if turn['role'] == 'tool' else turn['role']) }}
    {%- if tools and loop.first %}
        {{- 'Given the following functions, please respond with a JSON for a function call with its proper ' }}
        {{- 'arguments that best answers the given prompt.\n\nRespond in the format {"name": function name, ' }}
        {{- '"parameters": dictionary of argument name and its value}.Do not use variables.\n\n' }}
        {%- for tool in tools %}
            {{- tool | tojson(indent=4) ~ '\n\n' }}
        {%- endfor %}
    {%- endif %}
    {%- if turn['role'] == 'tool' %}
        {{- turn.content | tojson }}
    {%- elif 'tool_calls' in turn and turn.tool_calls %}
        {%- if turn.tool_calls | length > 1 %}
            {{- raise_exception('Llama 3 makes one tool call a turn. Give each call a turn of its own') }}
        {%- endif %}
        {%- set function = turn.tool_calls[0].function %}
        {{- {'name': function.name, 'parameters': function.arguments} | tojson }}
    {%- else %}
        {{- turn['content'] | trim }}
    {%- endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{{- header('assistant') if add_generation_prompt }}
""".strip()
