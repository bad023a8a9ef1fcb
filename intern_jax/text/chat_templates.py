"""ChatML, and the preambles that rewrite a chat's tools into messages which a template can show.

The preambles are Jinja too, so that an exported template gives the same text wherever it runs.
"""

CHATML = """\
{%- for message in messages %}
    {%- if message['role'] not in ['system', 'user', 'assistant', 'environment'] %}
        {{- raise_exception('the role ' + message['role'] + ' is not system, user, assistant or environment') }}
    {%- endif %}
    {{- '<|im_start|>' + message['role'] }}
    {%- if message['name'] %}
        {{- ' name=' + message['name'] }}
    {%- endif %}
    {{- '\\n' + message['content'] + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}"""

# InternLM2's own form.
AS_ACTIONS = r"""{%- set chat = namespace(messages=[], schemas=[], opening=0, text='') %}
{%- for message in messages %}
    {%- if message['role'] == 'system' and chat.opening == loop.index0 %}
        {%- set chat.opening = loop.index %}
    {%- endif %}
    {%- if message['tool_calls'] %}
        {%- set chat.text = message['content'] or '' %}
        {%- for call in message['tool_calls'] %}
            {%- if call['type'] == 'interpreter' %}
                {%- set action = '<|interpreter|>\n```python\n' + call['code'] + '\n```' %}
            {%- else %}
                {%- set request = {'name': call['function']['name'], 'parameters': call['function']['arguments']} %}
                {%- set action = '<|plugin|>\n' + request | tojson %}
            {%- endif %}
            {%- set chat.text = chat.text + '<|action_start|>' + action + '<|action_end|>' %}
        {%- endfor %}
        {%- set message = dict(message, content=chat.text, tool_calls=none) %}
    {%- elif message['role'] == 'tool' %}
        {%- set name = '<|interpreter|>' if message['name'] == '<|interpreter|>' else '<|plugin|>' %}
        {%- set message = dict(message, role='environment', name=name) %}
    {%- endif %}
    {%- set chat.messages = chat.messages + [message] %}
{%- endfor %}
{%- for tool in tools or [] %}
    {%- set chat.schemas = chat.schemas + [tool['function'] or tool] %}
{%- endfor %}
{%- set offer = {'role': 'system', 'name': '<|plugin|>', 'content': chat.schemas | tojson(indent=4)} %}
{%- set messages = chat.messages[:chat.opening] + ([offer] if tools else []) + chat.messages[chat.opening:] %}
{%- set tools = none %}
"""

# What templates that know tools expect. They have no interpreter, so it is a function like any other.
AS_OPENAI = r"""{%- set chat = namespace(messages=[], calls=[], tools=[]) %}
{%- for message in messages %}
    {%- if message['tool_calls'] %}
        {%- set chat.calls = [] %}
        {%- for call in message['tool_calls'] %}
            {%- if call['type'] == 'interpreter' %}
                {%- set function = {'name': 'interpreter', 'arguments': {'code': call['code']}} %}
                {%- set call = {'type': 'function', 'function': function} %}
            {%- endif %}
            {%- set chat.calls = chat.calls + [call] %}
        {%- endfor %}
        {%- set message = dict(message, content=message['content'] or '', tool_calls=chat.calls) %}
    {%- elif message['role'] == 'environment' %}
        {%- set message = {'role': 'tool', 'content': message['content']} %}
    {%- elif message['role'] == 'system' and message['name'] in ['<|plugin|>', '<|interpreter|>'] %}
        {%- set earlier = chat.messages[-1:] | selectattr('role', 'eq', 'system') | map(attribute='content') | list %}
        {%- set chat.messages = chat.messages[:-1] if earlier else chat.messages %}
        {%- set message = {'role': 'system', 'content': (earlier + [message['content']]) | join('\n\n')} %}
    {%- endif %}
    {%- set chat.messages = chat.messages + [message] %}
{%- endfor %}
{%- for tool in tools or [] %}
    {%- set chat.tools = chat.tools + [tool if tool['function'] else {'type': 'function', 'function': tool}] %}
{%- endfor %}
{%- set messages = chat.messages %}
{%- set tools = chat.tools or none %}
"""

# For templates that know nothing of tools.
AS_TEXT = (
    AS_OPENAI
    + r"""{%- set chat = namespace(messages=[], text='') %}
{%- if tools %}
    {%- set earlier = messages[:1] | selectattr('role', 'eq', 'system') | map(attribute='content') | list %}
    {%- set offer = 'You can call these functions:\n<tools>\n'
        + tools | map(attribute='function') | map('tojson') | join('\n')
        + '\n</tools>\nTo call one, write:\n<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>' %}
    {%- set system = {'role': 'system', 'content': (earlier + [offer]) | join('\n\n')} %}
    {%- set messages = [system] + messages[earlier | length:] %}
{%- endif %}
{%- for message in messages %}
    {%- if message['tool_calls'] %}
        {%- set chat.text = message['content'] %}
        {%- for call in message['tool_calls'] %}
            {%- set request = {'name': call['function']['name'], 'arguments': call['function']['arguments']} %}
            {%- set block = '<tool_call>\n' + request | tojson + '\n</tool_call>' %}
            {%- set chat.text = chat.text + '\n' + block if chat.text else block %}
        {%- endfor %}
        {%- set message = {'role': 'assistant', 'content': chat.text} %}
    {%- elif message['role'] == 'tool' %}
        {%- set text = '<tool_response>\n' + message['content'] + '\n</tool_response>' %}
        {%- if not loop.first and loop.previtem['role'] == 'tool' %}
            {%- set text = chat.messages[-1]['content'] + '\n' + text %}
            {%- set chat.messages = chat.messages[:-1] %}
        {%- endif %}
        {%- set message = {'role': 'user', 'content': text} %}
    {%- endif %}
    {%- set chat.messages = chat.messages + [message] %}
{%- endfor %}
{%- set messages = chat.messages %}
{%- set tools = none %}
"""
)
